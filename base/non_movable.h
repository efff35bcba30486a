#pragma once

namespace roundel {

/// Base of the classes that threads or callbacks point at, which must be neither copied nor moved.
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
