#include "ops/transport/mpi/plugin.h"

#include <mpi.h>

#include <array>
#include <map>
#include <mutex>
#include <new>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace roundel::mpi {
namespace {

/// Open MPI uses this tag on MPI_COMM_WORLD, so it is one that applications are unlikely to use.
constexpr int kCreateGroupTag = 32'003;

class OpenMpi final : public Plugin {
 public:
  [[nodiscard]] Callers allowed_callers() const noexcept override {
    int flag = 0;
    MPI_Initialized(&flag);
    if (flag == 0 || finalized()) return Callers::not_initialized;
    int level = MPI_THREAD_SINGLE;
    MPI_Query_thread(&level);
    if (level == MPI_THREAD_MULTIPLE) return Callers::any_thread;
    MPI_Is_thread_main(&flag);
    return flag != 0 || level == MPI_THREAD_SERIALIZED ? Callers::this_thread
                                                       : Callers::another_thread;
  }

  const char* start(World& world) noexcept override {
    int length = 0;
    std::array<char, 8192> version{};  // Large enough for any MPI.
    MPI_Get_library_version(version.data(), &length);
    if (!std::string_view(version.data()).starts_with("Open MPI")) {
      return "the program has loaded an MPI other than Open MPI";
    }
    if (finalized()) return "the program has already finalized MPI";

    int initialized = 0;
    MPI_Initialized(&initialized);
    int level = MPI_THREAD_SINGLE;
    const int status = initialized != 0
                           ? MPI_Query_thread(&level)
                           : MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
    if (status != MPI_SUCCESS) return cause(status);
    owns_mpi_ = owns_mpi_ || initialized == 0;
    world.multithreaded = level == MPI_THREAD_MULTIPLE;
    MPI_Comm_rank(MPI_COMM_WORLD, &world.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &world.size);
    return nullptr;
  }

  /// A private communicator isolates Roundel's messages and error handler from the application's.
  const char* use_communicator(const int* members, int count) noexcept override try {
    MPI_Comm& communicator =
        communicators_.try_emplace({members, members + count}, MPI_COMM_NULL).first->second;
    if (communicator == MPI_COMM_NULL) {
      MPI_Group world = MPI_GROUP_NULL;
      MPI_Group group = MPI_GROUP_NULL;
      MPI_Comm_group(MPI_COMM_WORLD, &world);
      MPI_Group_incl(world, count, members, &group);
      const int status =
          MPI_Comm_create_group(MPI_COMM_WORLD, group, kCreateGroupTag, &communicator);
      MPI_Group_free(&group);
      MPI_Group_free(&world);
      if (status != MPI_SUCCESS) return cause(status);
      MPI_Comm_set_errhandler(communicator, MPI_ERRORS_RETURN);
    }
    communicator_ = communicator;
    watch_for_finalize();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return "out of memory";
  }

  const char* broadcast(void* data, int size) noexcept override {
    return cause(MPI_Bcast(data, size, MPI_BYTE, 0, communicator_));
  }

  [[nodiscard]] int max_tag() const noexcept override {
    int* largest = nullptr;
    int found = 0;
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&largest), &found);
    return found != 0 ? *largest : 32'767;
  }

  void stop() noexcept override {
    if (owns_mpi_ && !finalized()) MPI_Finalize();
  }

  const char* isend(const void* data, int size, int peer, int tag,
                    Request& request) noexcept override {
    return call(
        [&] { return MPI_Isend(data, size, MPI_BYTE, peer, tag, communicator_, &of(request)); });
  }

  const char* irecv(void* data, int size, int peer, int tag, Request& request) noexcept override {
    return call(
        [&] { return MPI_Irecv(data, size, MPI_BYTE, peer, tag, communicator_, &of(request)); });
  }

  const char* test(Request& request, int& size) noexcept override {
    return call([&] {
      int is_done = 0;
      MPI_Status status{};
      const int result = MPI_Test(&of(request), &is_done, &status);
      if (is_done == 0) return result;
      request = nullptr;
      return result != MPI_SUCCESS ? result : MPI_Get_count(&status, MPI_BYTE, &size);
    });
  }

  void cancel(Request& request) noexcept override {
    call([&] { return MPI_Cancel(&of(request)); });
  }

  const char* signal(int peer, int tag) noexcept override {
    return call([&] {
      MPI_Request request = MPI_REQUEST_NULL;
      // NOLINTNEXTLINE(clang-analyzer-optin.mpi.MPI-Checker): the request is freed, not waited for.
      const int result = MPI_Isend(nullptr, 0, MPI_BYTE, peer, tag, communicator_, &request);
      return result != MPI_SUCCESS ? result : MPI_Request_free(&request);
    });
  }

  const char* take_signal(int tag, int& peer) noexcept override {
    peer = -1;
    return call([&] {
      int is_found = 0;
      MPI_Message message = MPI_MESSAGE_NULL;
      MPI_Status status{};
      const int result =
          MPI_Improbe(MPI_ANY_SOURCE, tag, communicator_, &is_found, &message, &status);
      if (is_found == 0) return result;
      peer = status.MPI_SOURCE;
      return MPI_Mrecv(nullptr, 0, MPI_BYTE, &message, MPI_STATUS_IGNORE);
    });
  }

 private:
  static MPI_Request& of(Request& request) {
    static_assert(std::is_pointer_v<MPI_Request>);
    return reinterpret_cast<MPI_Request&>(request);
  }

  static bool finalized() {
    int flag = 0;
    MPI_Finalized(&flag);
    return flag != 0;
  }

  /// The application may finalize MPI at any time, and a call during or after that would abort the
  /// process. MPI_Finalize first deletes the attributes of MPI_COMM_SELF, which gives us notice.
  void watch_for_finalize() {
    if (std::exchange(is_watching_, true)) return;
    const auto on_delete = [](MPI_Comm, int, void* attribute, void*) {
      auto& self = *static_cast<OpenMpi*>(attribute);
      const std::scoped_lock lock(self.mutex_);
      self.is_finalizing_ = true;
      return MPI_SUCCESS;
    };
    int key = 0;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key, nullptr);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, this);
  }

  template <typename Call>
  const char* call(Call function) noexcept {
    const std::scoped_lock lock(mutex_);
    return is_finalizing_ ? "the program has finalized MPI" : cause(function());
  }

  static const char* cause(int status) {
    if (status == MPI_SUCCESS) return nullptr;
    thread_local std::array<char, MPI_MAX_ERROR_STRING> text{};
    int length = 0;
    MPI_Error_string(status, text.data(), &length);
    return text.data();
  }

  bool owns_mpi_ = false;
  bool is_watching_ = false;
  std::map<std::vector<int>, MPI_Comm> communicators_;
  MPI_Comm communicator_ = MPI_COMM_NULL;
  std::mutex mutex_;
  bool is_finalizing_ = false;
};

}  // namespace

extern "C" [[gnu::visibility("default")]] Plugin* roundel_open_mpi_plugin() {
  return new (std::nothrow) OpenMpi();
}

}  // namespace roundel::mpi
