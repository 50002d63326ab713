#include "runtime/dispatch.h"

#include <cstdlib>
#include <stdexcept>

#include "isa/list.h"

namespace sase {
namespace {

std::vector<Cpu> detect() {
  std::vector<Cpu> found;
#define SASE_OFFER(name, flags, runs_here, fastest) \
  if (runs_here) found.push_back({#name, &isa::name, fastest});
  SASE_INSTRUCTION_SETS(SASE_OFFER)
  return found;
}

const std::vector<Cpu>& supported() {
  static const std::vector<Cpu> choices = detect();
  return choices;
}

}  // namespace

const Cpu& active_cpu() {
  const char* forced = std::getenv("SASE_FAST_ISA");
  if (!forced || !*forced) return supported().back();
  std::string names;
  for (const Cpu& choice : supported()) {
    if (choice.name == forced) return choice;
    names += (names.empty() ? "" : ", ") + choice.name;
  }
  throw std::invalid_argument("SASE_FAST_ISA is '" + std::string(forced) +
                              "', expected one that this CPU runs: " + names);
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Cpu& choice : supported()) names.push_back(choice.name);
  return names;
}

}  // namespace sase
