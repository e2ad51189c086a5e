// Runs the CPU backend's plans in a program of their own, which can be built for a sanitizer or another processor.
// It first prints a line with all that the ops' bindings offer. A request is then a line of words, a line with each
// buffer's size and offset, and the buffers, as remote.py writes them. The answer is the buffers afterwards.
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <iterator>
#include <memory>
#include <sstream>
#include <thread>

#include "binding.h"
#include "isa.h"

using namespace nd;

namespace {

template <class T>
std::vector<T> receive_line() {
    std::string line;
    if (!std::getline(std::cin, line)) std::exit(0);
    std::istringstream words(line);
    return {std::istream_iterator<T>(words), std::istream_iterator<T>()};
}

// Each buffer ends with its allocation, so that the address sanitizer sees any access past it.
struct Caller {
    Request request;
    std::vector<std::unique_ptr<void, decltype(&std::free)>> blocks;

    char* add_buffer(size_t size, size_t offset) {
        void* memory = nullptr;
        if (posix_memalign(&memory, 64, offset + size)) std::abort();
        blocks.emplace_back(memory, std::free);
        return request.buffers.emplace_back(static_cast<char*>(memory) + offset);
    }
};

}  // namespace

int main(int, char** arguments) {
    use_instruction_set(arguments[1]);
    Module module;
    Binding::bind_all(module);
    for (const auto& handler : module.handlers) std::cout << handler.first << ' ';
    std::cout << std::endl;
    for (;;) {
        Caller caller, twin;
        twin.request.words = caller.request.words = receive_line<std::string>();
        const std::vector<size_t> layout = receive_line<size_t>();
        for (size_t i = 0; i < layout.size(); i += 2) {
            char* buffer = caller.add_buffer(layout[i], layout[i + 1]);
            std::cin.read(buffer, layout[i]);
            std::memcpy(twin.add_buffer(layout[i], layout[i + 1]), buffer, layout[i]);
        }
        // Two callers at once compete for the workers and the pool, and must get the same bits.
        const auto& run = module.handlers.at(caller.request.words.at(0));
        std::thread other([&] { run(twin.request); });
        run(caller.request);
        other.join();
        for (size_t i = 0; i < caller.request.buffers.size(); ++i) {
            if (std::memcmp(caller.request.buffers[i], twin.request.buffers[i], layout[2 * i])) {
                return std::cerr << "two callers got different bits\n", 1;
            }
            std::cout.write(caller.request.buffers[i], layout[2 * i]);
        }
        std::cout.flush();
    }
}
