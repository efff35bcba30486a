#pragma once

#include <string>

namespace roundel::launcher {

/// What --check-build prints, in horovodrun's form.
std::string describe_build();

}  // namespace roundel::launcher
