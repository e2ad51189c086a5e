#include "stubs.h"

#include <algorithm>

// The frame is described to the unwinder, since a kernel's exceptions pass through it.
asm(R"(
    .pushsection .text
    .balign 16
    .hidden nd_table_stubs
    .globl nd_table_stubs
nd_table_stubs:
    .set .Lindex, 0
    .rept 32768
    endbr64
    movl $.Lindex, %r11d
    jmp .Lsave_registers
    .balign 16
    .set .Lindex, .Lindex + 1
    .endr
.Lsave_registers:
    .cfi_startproc
    subq $120, %rsp
    .cfi_def_cfa_offset 128
    .set .Loffset, 0
    .irp register, rdi, rsi, rdx, rcx, r8, r9, xmm0, xmm1, xmm2, xmm3, xmm4, xmm5, xmm6, xmm7
    movq %\register, .Loffset(%rsp)
    .set .Loffset, .Loffset + 8
    .endr
    leaq 128(%rsp), %rax
    movq %rax, 112(%rsp)
    movl %r11d, %edi
    movq %rsp, %rsi
    call nd_table_enter
    addq $120, %rsp
    .cfi_def_cfa_offset 8
    ret
    .cfi_endproc
    .popsection
)");

extern "C" char nd_table_stubs[];

namespace nd::table {

static_assert(kStubCount == 32768 && sizeof(Registers) == 120, "The assembly above has these figures.");

void* stub_address(size_t index) { return nd_table_stubs + 16 * index; }

void call_with(void* function, const Registers& registers, size_t stack_words) {
    // A struct of this size is passed on the stack, just where a function looks for its later arguments.
    struct Stack {
        uint64_t words[kMostStackWords];
    } stack;
    std::copy_n(registers.stack, stack_words, stack.words);
    using I = uint64_t;
    using F = double;
    const I* i = registers.integers;
    const F* f = registers.floats;
    reinterpret_cast<void (*)(I, I, I, I, I, I, F, F, F, F, F, F, F, F, Stack)>(function)(
        i[0], i[1], i[2], i[3], i[4], i[5], f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7], stack);
}

}  // namespace nd::table
