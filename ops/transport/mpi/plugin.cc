#include "ops/transport/mpi/plugin.h"

#include <mpi.h>

#include <array>
#include <map>
#include <new>
#include <string_view>
#include <vector>

namespace roundel::mpi {
namespace {

/// Open MPI uses this tag on MPI_COMM_WORLD, so it is one that applications are unlikely to use.
constexpr int kCreateGroupTag = 32'003;

class OpenMpi final : public Plugin {
 public:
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

  const char* isend(const std::byte* data, int size, int peer, int tag) noexcept override {
    return begin([&](MPI_Request* request) {
      return MPI_Isend(data, size, MPI_BYTE, peer, tag, communicator_, request);
    });
  }

  const char* irecv(std::byte* data, int size, int peer, int tag) noexcept override {
    return begin([&](MPI_Request* request) {
      return MPI_Irecv(data, size, MPI_BYTE, peer, tag, communicator_, request);
    });
  }

  const char* test(bool& done) noexcept override {
    done = requests_.empty();
    if (done) return nullptr;
    int flag = 0;
    const int status = MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &flag,
                                   MPI_STATUSES_IGNORE);
    done = flag != 0;
    if (done) requests_.clear();
    return cause(status);
  }

  void abandon() noexcept override {
    for (MPI_Request& request : requests_) {
      if (request == MPI_REQUEST_NULL || finalized()) continue;
      MPI_Cancel(&request);
      MPI_Request_free(&request);
    }
    requests_.clear();
  }

 private:
  static bool finalized() {
    int flag = 0;
    MPI_Finalized(&flag);
    return flag != 0;
  }

  template <typename Call>
  const char* begin(Call call) noexcept {
    // After MPI_Finalize, the call would abort the process.
    if (finalized()) return "the program has finalized MPI";
    try {
      return cause(call(&requests_.emplace_back(MPI_REQUEST_NULL)));
    } catch (const std::bad_alloc&) {
      return "out of memory";
    }
  }

  const char* cause(int status) {
    if (status == MPI_SUCCESS) return nullptr;
    int length = 0;
    MPI_Error_string(status, cause_.data(), &length);
    return cause_.data();
  }

  bool owns_mpi_ = false;
  std::map<std::vector<int>, MPI_Comm> communicators_;
  MPI_Comm communicator_ = MPI_COMM_NULL;
  std::vector<MPI_Request> requests_;
  std::array<char, MPI_MAX_ERROR_STRING> cause_{};
};

}  // namespace

extern "C" [[gnu::visibility("default")]] Plugin* roundel_open_mpi_plugin() {
  return new (std::nothrow) OpenMpi();
}

}  // namespace roundel::mpi
