// Runs one kernel call that arrives on stdin, so that the test suite can drive a build which
// Python cannot load: another architecture, under an emulator.
//
// In: a line "name number bytes dtype strides..." for each field that is present, followed by that
// many bytes. A tensor's number is its offset in those bytes. Out: the bytes of each field in turn.
#include <algorithm>
#include <iostream>
#include <string>
#include <vector>

#include "isa/list.h"
#include "ops/pool/driver/driver.h"

using sase::Index;
namespace pool = sase::pool;

struct Field {
  std::string name;
  Index number, dtype;
  sase::Tokens strides;
  std::vector<char> bytes;
};

static std::vector<Field> fields;

static Field* find(const std::string& name) {
  const auto found = std::find_if(fields.begin(), fields.end(),
                                  [&](const Field& field) { return field.name == name; });
  return found == fields.end() ? nullptr : &*found;
}

template <class Number>
static void fill(Number& to, Field& from) {
  to = static_cast<Number>(from.number);
}

template <class Element>
static void fill(Element*& to, Field& from) {
  if (!from.bytes.empty()) to = reinterpret_cast<Element*>(&from.bytes[from.number]);
}

static void fill(sase::TypedPointer& to, Field& from) {
  to.dtype = static_cast<sase::Dtype>(from.dtype);
  if (!from.bytes.empty()) to.data = &from.bytes[from.number];
}

static void fill(sase::Tokens& to, Field& from) {
  to = from.strides;
  fill(to.data, from);
}

template <class Record>
static void fill_record(Record& record, const std::string& prefix) {
  record.each_field([&](const char* name, auto& member) {
    if (Field* field = find(prefix + "." + name)) fill(member, *field);
  });
}

int main() {
  Field field{};
  for (Index size; std::cin >> field.name >> field.number >> size >> field.dtype >>
                   field.strides.batch_stride >> field.strides.token_stride >>
                   field.strides.feature_stride;) {
    field.bytes.resize(size);
    std::cin.ignore().read(field.bytes.data(), size);
    fields.push_back(field);
  }

  pool::Call call{};
  fill_record<pool::KernelSettings>(call, "KernelSettings");
  fill_record(call.in, "Inputs");
  fill_record(call.out, "Outputs");
  fill_record(call.grad_out, "GradOutputs");
  fill_record(call.grad, "Gradients");
  const auto pass = find("GradOutputs.dm") ? pool::backward : pool::forward;
  pass(sase::isa::generic.pool, {}, call, find("threads")->number);

  for (const Field& each : fields) std::cout.write(each.bytes.data(), each.bytes.size());
}
