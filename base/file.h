#pragma once

#include <string_view>
#include <utility>

namespace roundel {

/// Owns a file descriptor.
class File {
 public:
  File() = default;
  explicit File(int descriptor) : descriptor_(descriptor) {}
  File(File&& other) noexcept : descriptor_(other.release()) {}
  File& operator=(File&& other) noexcept;
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  /// Takes ownership of a system call's result, or throws "cannot <attempt>" if the call failed.
  static File checked(int result, std::string_view attempt);

  [[nodiscard]] int get() const { return descriptor_; }
  [[nodiscard]] int release() { return std::exchange(descriptor_, -1); }
  explicit operator bool() const { return descriptor_ >= 0; }

 private:
  int descriptor_ = -1;
};

/// Writes all of `text`, blocking if needed. Returns false on an error, such as a closed pipe.
bool write_all(int descriptor, std::string_view text);

}  // namespace roundel
