#include "base/check.h"

#include <stdexcept>
#include <string>

namespace sase {

void check_failed(const char* function, const char* condition) {
  throw std::logic_error(std::string(function) + " requires " + condition);
}

}  // namespace sase
