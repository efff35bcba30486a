#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "bindings/common/request.h"
#include "bindings/xla/custom_call.h"

namespace roundel::tf {

/// Describes a custom call, because the interface that TensorFlow's XLA offers passes only bare
/// pointers and one string. `roundel/tensorflow/_xla.py` writes that string, as pairs of quoted
/// keys and values. A number that was unknown during tracing is written "?i", for element i of an
/// operand that has the run-time numbers. Immutable.
class XlaConfig {
 public:
  /// Parses each distinct text once. Thread-safe.
  static const XlaConfig& of(std::string_view text);

  explicit XlaConfig(std::string_view text);

  /// The number of run-time numbers, of operands and of results. Tokens do not count.
  [[nodiscard]] std::size_t number_count() const { return number_count_; }
  [[nodiscard]] std::size_t operand_count() const { return operands_.size(); }
  [[nodiscard]] std::size_t result_count() const { return results_.size(); }

 private:
  friend class XlaArguments;

  /// A constant, or the index of a run-time number.
  struct Number {
    double value = 0;
    bool is_index = false;
  };
  struct TensorType {
    roundel_dtype dtype;
    std::vector<Number> shape;
  };

  static Number parse_number(std::string_view text);
  static TensorType parse_type(const std::string& text);

  std::map<std::string, std::string, std::less<>> attributes_;
  std::vector<TensorType> operands_;
  std::vector<TensorType> results_;
  std::size_t number_count_ = 0;
};

/// The tensors and attributes of one run of a custom call. Throws `Failure`.
class XlaArguments final : public xla::Attributes {
 public:
  XlaArguments(const XlaConfig& config, std::vector<double> numbers, void* const* operands,
               void* const* results);

  [[nodiscard]] std::span<const roundel_tensor> operands() { return operands_.finish(); }
  [[nodiscard]] std::span<const roundel_tensor> results() { return results_.finish(); }

  [[nodiscard]] std::string text(std::string_view name) const override;
  [[nodiscard]] std::int32_t integer(std::string_view name) const override;
  [[nodiscard]] double real(std::string_view name) const override;

 private:
  [[nodiscard]] double value_of(XlaConfig::Number number) const;
  void add(TensorList& list, std::span<const XlaConfig::TensorType> types, void* const* data) const;

  const XlaConfig* config_;
  std::vector<double> numbers_;
  TensorList operands_;
  TensorList results_;
};

}  // namespace roundel::tf
