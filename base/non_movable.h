#pragma once

#include <boost/core/noncopyable.hpp>

namespace roundel {

/// Base class for objects that must keep their address, because threads or callbacks point at them.
using NonMovable = boost::noncopyable;

}  // namespace roundel
