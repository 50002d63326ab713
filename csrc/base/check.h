// Preconditions, checked in every build. A failure is a bug in the caller, never bad user input.
#pragma once

#define SASE_CHECK(condition) \
  (__builtin_expect(!(condition), 0) ? ::sase::check_failed(__func__, #condition) : void())

namespace sase {

// Throws std::logic_error. Inside parallel_for that ends the process, with the same message.
[[noreturn]] void check_failed(const char* function, const char* condition);

}  // namespace sase
