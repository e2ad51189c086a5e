// The Module that binding.h takes in place of Python's. It calls a plan's methods with arguments read from a Request.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "dtype.h"

namespace nd {

// Words as remote.py writes them: `name=` before each field's value, and `arguments=` before those of the call.
struct Request {
    std::vector<std::string> words;
    std::vector<char*> buffers;
    std::size_t position = 0;

    void seek(const std::string& name) {
        position = std::find(words.begin(), words.end(), name + "=") - words.begin() + 1;
        if (position > words.size()) throw std::invalid_argument("the request has no " + name);
    }

    template <class T>
    T next() {
        T value{};
        return read(value), value;
    }

    template <class T>
    T field(const char* name) {
        return seek(name), next<T>();
    }

    // Braces evaluate from left to right, so arguments are read in their order.
    template <class... Args>
    std::tuple<Args...> arguments() {
        seek("arguments");
        return std::tuple<Args...>{next<Args>()...};
    }

private:
    template <class T>
    void read(T& value) {
        const std::string& word = words.at(position++);
        if constexpr (std::is_pointer_v<T>) {
            value = word == "0" ? nullptr : buffers.at(std::stoul(word.substr(1)));
        } else if constexpr (std::is_floating_point_v<T>) {
            value = std::stod(word);
        } else {
            value = T(std::stoll(word));
        }
    }

    template <class T>
    void read(std::optional<T>& value) {
        words.at(position) == "None" ? void(++position) : read(value.emplace());
    }

    template <class T>
    void read(std::vector<T>& values) {
        values.resize(next<std::size_t>());
        for (T& value : values) read(value);
    }

    template <class... T>
    void read(std::tuple<T...>& values) {
        next<std::size_t>();  // Python sends the length of every sequence
        std::apply([this](T&... value) { (read(value), ...); }, values);
    }
};

using Handlers = std::map<std::string, std::function<void(Request&)>>;

template <class Plan>
struct PlanClass {
    Handlers& handlers;
    std::string prefix;
    std::function<Plan(Request&)> make;

    template <class Result, class... Args>
    PlanClass& method(const char* name, Result (Plan::*run)(Args...) const) {
        return add<Args...>(name, run);
    }

    template <class Result, class... Args>
    PlanClass& method(const char* name, Result (*run)(const Plan&, Args...)) {
        return add<Args...>(name, run);
    }

    template <class... Args, class Run>
    PlanClass& add(const char* name, Run run) {
        handlers[prefix + name] = [make = make, run](Request& request) {
            const Plan plan = make(request);
            std::apply([&](Args... args) { std::invoke(run, plan, args...); }, request.arguments<Args...>());
        };
        return *this;
    }
};

struct Module {
    Handlers handlers;

    template <class Plan, class... Fields, class... Names>
    PlanClass<Plan> plan(const char* name, Plan (*make)(Fields...), Names... names) {
        return {handlers, name + std::string("."), [=](Request& from) { return make(from.field<Fields>(names)...); }};
    }

    template <class... Args>
    void function(const char* name, void (*run)(Args...)) {
        handlers[name] = [run](Request& request) { std::apply(run, request.arguments<Args...>()); };
    }
};

}  // namespace nd
