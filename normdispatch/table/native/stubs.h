// Eager code calls a kernel through a plain function pointer with that kernel's own signature. So each of our entries
// needs an address of its own that takes any arguments. These stubs are assembled with the module: libffi would make
// them at run time, but its soname differs between distributions, and one wheel must load on all of them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace nd::table {

constexpr size_t kStubCount = 32768;
constexpr size_t kIntegerRegisters = 6, kFloatRegisters = 8, kMostStackWords = 48;

// A call's arguments, where the System V convention for x86-64 has put them.
struct Registers {
    uint64_t integers[kIntegerRegisters];
    double floats[kFloatRegisters];
    const uint64_t* stack;
};

// Gives each argument's address in turn. Every argument is a pointer or one number.
class ArgumentReader {
public:
    explicit ArgumentReader(const Registers& registers) : registers_(registers) {}

    const void* integer() { return integers_ < kIntegerRegisters ? &registers_.integers[integers_++] : spilled(); }
    const void* real() { return floats_ < kFloatRegisters ? &registers_.floats[floats_++] : spilled(); }
    template <class T>
    T* pointer() {
        return *static_cast<T* const*>(integer());
    }
    size_t stack_words() const { return words_; }

private:
    const void* spilled() { return registers_.stack + words_++; }

    const Registers& registers_;
    size_t integers_ = 0, floats_ = 0, words_ = 0;
};

void* stub_address(size_t index);

// Calls a function with the very arguments that a stub got.
void call_with(void* function, const Registers& registers, size_t stack_words);

}  // namespace nd::table

// Each stub calls this with its index.
extern "C" void nd_table_enter(size_t index, const nd::table::Registers* registers);
