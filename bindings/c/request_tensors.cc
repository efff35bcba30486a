#include "bindings/c/request_tensors.h"

#include <algorithm>
#include <unordered_map>

#include "base/limits.h"
#include "bindings/c/arguments.h"

namespace roundel {
namespace {

/// A tensor whose shape need not match that of another.
struct Buffer {
  TensorType type;
  TensorView view;

  [[nodiscard]] std::string text() const { return concat(type.dtype, " ", bracketed(type.shape)); }
};

enum class Use : std::uint8_t { input, output };

Buffer read_buffer(const roundel_tensor* array, std::size_t index, Use use) {
  const roundel_tensor tensor =
      read_versioned(array, index, use == Use::input ? "inputs" : "outputs");
  Buffer buffer{.type = to_type(tensor)};
  buffer.view = to_view(tensor, buffer.type);
  if (use == Use::output) check_writable(tensor, buffer.type);
  return buffer;
}

std::int64_t elements_of(const TensorType& type) {
  return static_cast<std::int64_t>(type.bytes() / size_of(type.dtype));
}

void check_whole(const Buffer& whole, const TensorType& part, std::size_t members) {
  if (whole.type.dtype == part.dtype && whole.type.bytes() == members * part.bytes()) return;
  throw invalid_argument(whole.text(), " is not ", members, " times ", part.dtype, " ",
                         bracketed(part.shape));
}

void check_part(const Buffer& part, std::size_t index, const TensorType& own,
                bool must_have_its_size) {
  if (part.type.dtype == own.dtype && (!must_have_its_size || part.type.bytes() == own.bytes()))
    return;
  throw invalid_argument("tensor ", index, " of the list is ", part.text(), ", which does not fit ",
                         own.dtype, " ", bracketed(own.shape));
}

bool have_one_shape(const roundel_tensor* array, std::size_t first, std::size_t count) {
  const Shape shape = to_type(read_versioned(array, first, "a list")).shape;
  for (std::size_t i = first + 1; i < first + count; ++i) {
    if (to_type(read_versioned(array, i, "a list")).shape != shape) return false;
  }
  return true;
}

/// Catches tied weights, which would be reduced twice. The caller must avoid any other overlap.
void check_distinct(const Work& work, const Descriptor& descriptor) {
  if (!reduces(descriptor.kind) || work.outputs.size() < 2) return;
  std::unordered_map<const std::byte*, std::size_t> index_of;
  for (std::size_t index = 0; index < work.outputs.size(); ++index) {
    if (work.outputs[index].size() == 0) continue;
    const auto [earlier, is_new] = index_of.emplace(work.outputs[index].data(), index);
    if (is_new) continue;
    throw invalid_argument("tensors ", earlier->second + 1, " and ", index + 1,
                           " of the group would be written to the same memory; list it once");
  }
}

bool overlap(const TensorView& first, const TensorView& second) {
  const std::span a = first.extent();
  const std::span b = second.extent();
  return !a.empty() && !b.empty() && a.data() < b.data() + b.size() &&
         b.data() < a.data() + a.size();
}

/// Whether `part` is the same memory as part `index` of a tensor, which is `whole` or has `parts`.
bool is_part_of(const TensorView& part, std::size_t index, const TensorView& whole,
                std::span<const TensorView> parts) {
  if (!parts.empty()) return part == parts[index];
  return part.dense() && whole.dense() && part.data() == whole.data() + index * part.size();
}

}  // namespace

void RequestTensors::read_inputs(Descriptor& descriptor) const {
  const Kind kind = descriptor.kind;
  const bool takes_parts =
      kind == Kind::reducescatter || kind == Kind::alltoall || kind == Kind::scatter;
  const bool has_parts = takes_parts && request_.input_parts != nullptr;
  const std::size_t max = moves_data(kind) ? limits::kGroupTensors : 0;
  if (request_.count > max) {
    throw invalid_argument("it takes at most ", max, " tensors, not ", request_.count);
  }
  if ((has_parts || kind == Kind::gather || kind == Kind::scatter) && request_.count != 1) {
    throw invalid_argument("it takes one tensor, not ", request_.count);
  }
  descriptor.tensors.resize(request_.count);
  if (kind == Kind::scatter) return read_scatter(descriptor);
  if (has_parts) return read_input_parts(descriptor);

  for (std::size_t i = 0; i < request_.count; ++i) {
    const roundel_tensor input = read_versioned(request_.inputs, i, "inputs");
    TensorType& type = descriptor.tensors[i];
    read_type(input, type);
    if (descriptor.is_plan) continue;
    work_.inputs.push_back(to_view(input, type));
    if (is_cut_by_outputs(kind, i, type)) type.shape = {elements_of(type)};
  }
}

bool RequestTensors::is_cut_by_outputs(Kind kind, std::size_t index, const TensorType& type) const {
  if (kind == Kind::allgather && request_.allocate == nullptr) {
    if (request_.output_parts == nullptr) return type.shape.empty();
    check_part_count(request_.output_part_count, request_.count);
    return type.shape.empty() ||
           !have_one_shape(request_.output_parts, index * set_.size(), set_.size());
  }
  if (kind != Kind::reducescatter || !is_group(set_.id)) return false;
  const bool has_equal_rows =
      !type.shape.empty() && type.shape.front() % std::ssize(set_.ranks) == 0;
  return !has_equal_rows &&
         type.bytes() ==
             set_.size() * read_buffer(request_.outputs, index, Use::output).type.bytes();
}

void RequestTensors::read_input_parts(Descriptor& descriptor) const {
  check_part_count(request_.input_part_count, 1);
  TensorType& whole = descriptor.tensors.front();
  whole = read_buffer(request_.input_parts, 0, Use::input).type;
  descriptor.splits.clear();
  std::int64_t elements = 0;
  for (std::size_t member = 0; member < set_.size(); ++member) {
    const Buffer part = read_buffer(request_.input_parts, member, Use::input);
    check_part(part, member, whole, /*must_have_its_size=*/false);
    work_.input_parts.push_back(part.view);
    elements += descriptor.splits.emplace_back(elements_of(part.type));
  }
  work_.inputs.resize(1);
  if (descriptor.kind == Kind::reducescatter &&
      have_one_shape(request_.input_parts, 0, set_.size())) {
    whole.shape.insert(whole.shape.begin(), std::ssize(set_.ranks));
    descriptor.splits.clear();
  } else {
    whole.shape = {elements};
  }
  whole.check();
}

void RequestTensors::read_scatter(Descriptor& descriptor) const {
  const TensorType& type = descriptor.tensors.front() =
      read_buffer(request_.outputs, 0, Use::output).type;
  work_.inputs.resize(1);
  if (descriptor.root != rank_) return;
  if (request_.input_parts == nullptr) {
    const Buffer whole = read_buffer(request_.inputs, 0, Use::input);
    check_whole(whole, type, set_.size());
    work_.inputs.front() = whole.view;
    return;
  }
  check_part_count(request_.input_part_count, 1);
  for (std::size_t member = 0; member < set_.size(); ++member) {
    const Buffer part = read_buffer(request_.input_parts, member, Use::input);
    check_part(part, member, type, /*must_have_its_size=*/true);
    work_.input_parts.push_back(part.view);
  }
}

void RequestTensors::read_outputs(const Descriptor& descriptor) const {
  const Kind kind = descriptor.kind;
  const bool gets_nothing =
      (kind == Kind::reduce || kind == Kind::gather) && descriptor.root != rank_;
  if (gets_nothing) return work_.outputs.resize(request_.count);
  if (has_uneven_rows(kind) || kind == Kind::gather) return read_gathered(descriptor);

  if (request_.collective == ROUNDEL_SEND) {
    // A send is the root of an in-place broadcast, so it writes nothing.
    work_.outputs = work_.inputs;
  } else if (kind == Kind::reducescatter) {
    read_shards(descriptor);
  } else if (request_.outputs == nullptr) {
    for (std::size_t i = 0; i < request_.count; ++i) {
      check_writable(read_versioned(request_.inputs, i, "inputs"), descriptor.tensors[i]);
    }
    work_.outputs = work_.inputs;
  } else {
    for (std::size_t i = 0; i < request_.count; ++i) {
      const roundel_tensor output = read_versioned(request_.outputs, i, "outputs");
      work_.outputs.push_back(checked_view(output, descriptor.tensors[i], "an output"));
      check_writable(output, descriptor.tensors[i]);
    }
  }
  check_distinct(work_, descriptor);
  if (kind == Kind::reducescatter || kind == Kind::scatter) handle_overlap(descriptor);
}

void RequestTensors::read_shards(const Descriptor& descriptor) const {
  for (std::size_t i = 0; i < request_.count; ++i) {
    const TensorType& input = descriptor.tensors[i];
    const Buffer output = read_buffer(request_.outputs, i, Use::output);
    TensorType share = input;
    share.shape.front() = shard_rows(descriptor, input, set_.index_of(rank_), set_.size());
    const bool fits = is_group(set_.id) || !work_.input_parts.empty()
                          ? output.type.dtype == share.dtype && output.type.bytes() == share.bytes()
                          : output.type == share;
    if (!fits) {
      throw invalid_argument("an output is ", output.text(), " but must be ", share.dtype, " ",
                             bracketed(share.shape));
    }
    work_.outputs.push_back(output.view);
  }
}

void RequestTensors::read_gathered(const Descriptor& descriptor) const {
  const Kind kind = descriptor.kind;
  if (kind == Kind::alltoall) work_.received_splits = request_.received_splits;
  if (kind != Kind::gather && request_.allocate != nullptr) {
    work_.allocate = [allocate = request_.allocate, context = request_.context](
                         std::size_t index, const TensorType& type) {
      const roundel_tensor output = to_c(type, nullptr);
      return allocate(context, index, &output);
    };
    return;
  }
  if (request_.outputs == nullptr && request_.output_parts == nullptr) {
    throw invalid_argument("outputs, output_parts and allocate are all null");
  }

  const std::size_t members = set_.size();
  work_.outputs.resize(request_.count);
  if (request_.output_parts != nullptr)
    check_part_count(request_.output_part_count, request_.count);
  for (std::size_t i = 0; i < request_.count; ++i) {
    const TensorType& own = descriptor.tensors[i];
    if (request_.output_parts == nullptr) {
      const Buffer whole = read_buffer(request_.outputs, i, Use::output);
      // The parts of an alltoall need only have the size of this rank's own.
      TensorType part = own;
      if (kind == Kind::alltoall) part.shape.front() = descriptor.splits[set_.index_of(rank_)];
      check_whole(whole, part, members);
      work_.outputs[i] = whole.view;
      continue;
    }
    for (std::size_t member = 0; member < members; ++member) {
      const Buffer part = read_buffer(request_.output_parts, i * members + member, Use::output);
      check_part(part, member, own,
                 kind == Kind::gather || (kind == Kind::allgather && set_.ranks[member] == rank_));
      work_.output_parts.push_back(part.view);
    }
  }
  handle_overlap(descriptor);
}

void RequestTensors::check_part_count(std::size_t count, std::size_t tensors) const {
  if (count == tensors * set_.size()) return;
  throw invalid_argument("the list has ", count, " tensors for ", set_.size(), " ranks",
                         tensors == 1 ? "" : concat(" and ", tensors, " inputs"));
}

void RequestTensors::handle_overlap(const Descriptor& descriptor) const {
  const std::size_t members = set_.size();
  const std::size_t me = set_.index_of(rank_);
  const bool gathers = descriptor.kind == Kind::allgather || descriptor.kind == Kind::gather;
  for (std::size_t i = 0; i < request_.count; ++i) {
    const TensorView& input = work_.inputs[i];
    const TensorView& output = work_.outputs[i];
    const std::span<const TensorView> input_parts = work_.input_parts;
    const auto output_parts = parts_of(work_.output_parts, i, members);
    const bool is_even = descriptor.kind != Kind::reducescatter || !input_parts.empty() ||
                         input.size() == members * output.size();
    const bool is_in_place = gathers ? is_part_of(input, me, output, output_parts)
                                     : descriptor.kind != Kind::alltoall && is_even &&
                                           is_part_of(output, me, input, input_parts);
    if (is_in_place) continue;
    handle_overlap(descriptor.device, input_parts.empty() ? std::span(&input, 1) : input_parts,
                   output_parts.empty() ? std::span(&output, 1) : output_parts);
  }
}

void RequestTensors::handle_overlap(Device device, std::span<const TensorView> inputs,
                                    std::span<const TensorView> outputs) const {
  for (const TensorView& from : inputs) {
    for (const TensorView& to : outputs) {
      if (!overlap(from, to)) continue;
      if (device == Device::cpu) {
        work_.copies_inputs = true;
      } else if (from.dense() && to.dense()) {
        throw invalid_argument(
            "its output overlaps its input, and is not in place; copy the input first");
      }
    }
  }
}

}  // namespace roundel
