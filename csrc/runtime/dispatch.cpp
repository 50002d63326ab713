#include "runtime/dispatch.h"

#include <cstdlib>
#include <stdexcept>

#include "isa/list.h"

namespace sase {
namespace {

struct Choice {
  std::string name;
  const Kernel* kernel;
};

std::vector<Choice> detect() {
  std::vector<Choice> found;
#define SASE_OFFER(name, flags, runs_here) \
  if (runs_here) found.push_back({#name, &isa::name});
  SASE_INSTRUCTION_SETS(SASE_OFFER)
  return found;
}

const std::vector<Choice>& supported() {
  static const std::vector<Choice> choices = detect();
  return choices;
}

const Choice& choose() {
  const char* forced = std::getenv("SASE_FAST_ISA");
  if (!forced || !*forced) return supported().back();
  std::string names;
  for (const Choice& choice : supported()) {
    if (choice.name == forced) return choice;
    names += (names.empty() ? "" : ", ") + choice.name;
  }
  throw std::invalid_argument("SASE_FAST_ISA is '" + std::string(forced) +
                              "', expected one that this CPU runs: " + names);
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Choice& choice : supported()) names.push_back(choice.name);
  return names;
}

std::string instruction_set() { return choose().name; }

const Kernel& active_kernel() { return *choose().kernel; }

}  // namespace sase
