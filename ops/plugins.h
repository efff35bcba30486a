#pragma once

#include <dlfcn.h>

#include <string>
#include <string_view>

namespace roundel {

/// Plugins are in the runtime library's folder, both in the build tree and when installed.
inline std::string plugin_path(std::string_view file) {
  Dl_info runtime{};
  ::dladdr(reinterpret_cast<void*>(&plugin_path), &runtime);
  std::string path = runtime.dli_fname;
  return path.erase(path.rfind('/') + 1).append(file);
}

}  // namespace roundel
