#pragma once

#include <dlfcn.h>
#include <unistd.h>

#include <string>
#include <string_view>

#include "base/error.h"

namespace roundel {

/// Plugins are in the runtime library's folder, both in the build tree and when installed.
inline std::string plugin_path(std::string_view file) {
  Dl_info runtime{};
  ::dladdr(reinterpret_cast<void*>(&plugin_path), &runtime);
  std::string path = runtime.dli_fname;
  return path.erase(path.rfind('/') + 1).append(file);
}

inline bool has_plugin(std::string_view file) {
  return ::access(plugin_path(file).c_str(), R_OK) == 0;
}

/// The library is never closed, because a thread that timed out may still be running its code.
inline void* find_plugin_symbol(std::string_view file, const char* symbol) {
  void* const library = ::dlopen(plugin_path(file).c_str(), RTLD_NOW | RTLD_LOCAL);
  return library != nullptr ? ::dlsym(library, symbol) : nullptr;
}

/// Calls the plugin's factory function. `what` and `advice` go into the error if it cannot load.
template <typename Plugin>
Plugin* load_plugin(std::string_view file, const char* factory, std::string_view what,
                    std::string_view advice = "") {
  void* const open = find_plugin_symbol(file, factory);
  if (open == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message for each thread.
    throw Error(ErrorCode::system, concat("cannot load ", what, ": ", ::dlerror(), advice));
  }
  Plugin* const plugin = reinterpret_cast<Plugin* (*)()>(open)();
  if (plugin == nullptr) throw std::bad_alloc();
  return plugin;
}

}  // namespace roundel
