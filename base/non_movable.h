#pragma once

namespace roundel {

/// Base class for objects that must keep their address, because threads or callbacks point at them.
class NonMovable {
 public:
  NonMovable(const NonMovable&) = delete;
  NonMovable(NonMovable&&) = delete;
  NonMovable& operator=(const NonMovable&) = delete;
  NonMovable& operator=(NonMovable&&) = delete;

 protected:
  NonMovable() = default;
  ~NonMovable() = default;
};

}  // namespace roundel
