#include "launcher/cli/config_file.h"

#include <yaml-cpp/emitfromevents.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <array>
#include <set>
#include <sstream>
#include <utility>

#include "base/environment.h"
#include "base/error.h"
#include "launcher/cli/text_file.h"

namespace roundel::launcher {
namespace {

/// The keys that may follow `prefix`, which is empty or a section's name and a dot.
std::set<std::string_view> keys_under(std::string_view prefix) {
  std::set<std::string_view> keys;
  if (prefix.empty()) keys.insert("controller");
  for (const Tunable& tunable : tunables()) {
    if (!tunable.key.starts_with(prefix)) continue;
    const std::string_view rest = tunable.key.substr(prefix.size());
    keys.insert(rest.substr(0, rest.find('.')));
  }
  return keys;
}

/// At a stray comma, `YAML::LoadAll` finds empty documents until it runs out of memory.
std::vector<YAML::Node> load_documents(const std::string& text) {
  struct ProgressCheck : YAML::EmitFromEvents {
    using EmitFromEvents::EmitFromEvents;
    void OnDocumentStart(const YAML::Mark& mark) override {
      if (std::exchange(position, mark.pos) == mark.pos) {
        throw YAML::ParserException(mark, "expected a key");
      }
    }
    int position = -1;
  };
  std::istringstream stream(text);
  YAML::Parser parser(stream);
  YAML::Emitter unused;
  for (ProgressCheck check(unused); parser.HandleNextDocument(check);) {
  }
  return YAML::LoadAll(text);
}

class Reader {
 public:
  explicit Reader(const std::string& path) : path_(path) {}

  Config read() try {
    // YAML forbids indenting with tabs, but editors do it.
    for (const YAML::Node& document : load_documents(replaced(read_text(path_), "\t", "  "))) {
      for (const auto& [key, value] : entries(document, "")) {
        if (key == "controller") {
          set(key, value);
          continue;
        }
        for (const auto& [inner_key, inner] : entries(value, key + ".")) set(inner_key, inner);
      }
    }
    return config_;
  } catch (const YAML::Exception& error) {
    throw error_at(error.mark, error.msg);
  }

 private:
  [[nodiscard]] Error error_at(const YAML::Mark& mark, std::string_view what) const {
    return invalid_argument(path_, ", line ", mark.line + 1, ": ", what);
  }

  /// Returns the section's entries that have a value, under their full dotted keys.
  std::vector<std::pair<std::string, YAML::Node>> entries(const YAML::Node& section,
                                                          const std::string& prefix) {
    const std::set<std::string_view> known = keys_under(prefix);
    const std::string expected = concat("expected one of the keys ", join(known, ", "));
    if (!section.IsNull() && !section.IsMap()) throw error_at(section.Mark(), expected);
    std::vector<std::pair<std::string, YAML::Node>> found;
    for (const auto& entry : section) {
      const std::string key = prefix + entry.first.Scalar();
      if (!known.contains(entry.first.Scalar())) {
        const std::string warning = concat("ignoring the unknown key \"", key, "\"; ", expected);
        config_.warnings.emplace_back(error_at(entry.first.Mark(), warning).what());
        continue;
      }
      if (!seen_.insert(key).second) {
        throw error_at(entry.first.Mark(), concat(key, " is given twice"));
      }
      if (!entry.second.IsNull()) found.emplace_back(key, entry.second);
    }
    return found;
  }

  void set(const std::string& key, const YAML::Node& value) try {
    if (!value.IsScalar()) throw invalid_argument("it takes a single value");
    if (key == "controller") {
      constexpr auto kControllers = std::to_array<std::string_view>({"gloo", "mpi"});
      config_.use_mpi = Variable{"the value", value.Scalar()}.choice(kControllers) == 1;
      return;
    }
    const Tunable& tunable = *std::ranges::find(tunables(), key, &Tunable::key);
    if (!tunable.is_toggle()) {
      config_.tuning[&tunable] = tunable.convert(value.Scalar());
      return;
    }
    bool on = value.Scalar() == "1";
    if (!on && value.Scalar() != "0" && !YAML::convert<bool>::decode(value, on)) {
      throw invalid_argument("the value is \"", value.Scalar(), "\"; it must be true or false");
    }
    config_.tuning[&tunable] = on == (tunable.kind == Tunable::Kind::toggle) ? "1" : "0";
  } catch (const Error& error) {
    throw error_at(value.Mark(), concat(key, ": ", error.what()));
  }

  const std::string& path_;
  std::set<std::string> seen_;
  Config config_;
};

}  // namespace

Config read_config(const std::string& path) {
  return Reader(path).read();
}

}  // namespace roundel::launcher
