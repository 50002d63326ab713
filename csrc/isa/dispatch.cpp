#include "isa/dispatch.h"

#include <stdexcept>

#include "platform/cpu.h"

namespace sase {
namespace {

std::vector<InstructionSet> detect() {
  [[maybe_unused]] const CpuFeatures& cpu = cpu_features();
  std::vector<InstructionSet> found;
#define SASE_OFFER(name, flags, runs_here, ...) \
  if (runs_here) found.push_back({#name, &isa::name, {__VA_ARGS__}});
  SASE_INSTRUCTION_SETS(SASE_OFFER)
  return found;
}

const std::vector<InstructionSet>& supported() {
  static const std::vector<InstructionSet> choices = detect();
  return choices;
}

}  // namespace

const InstructionSet& instruction_set_named(const std::string& forced) {
  if (forced.empty()) return supported().back();
  std::string names;
  for (const InstructionSet& choice : supported()) {
    if (choice.name == forced) return choice;
    names += (names.empty() ? "" : ", ") + choice.name;
  }
  throw std::invalid_argument("SASE_FAST_ISA is '" + forced +
                              "', expected one that this CPU runs: " + names);
}

std::vector<std::string> instruction_set_names() {
  std::vector<std::string> names;
  for (const InstructionSet& choice : supported()) names.push_back(choice.name);
  return names;
}

}  // namespace sase
