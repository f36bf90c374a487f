// The one door through which upstream's graphs reach ggml, and the trap for ggml's assertions.
// prelude.hpp sends them here.

#pragma once

#include <functional>

#include "ggml.h"

namespace loom {

// While one lives, an assertion that fails on this thread outside a computation throws an Error
// instead of ending the process. That is safe because upstream builds each graph afresh in an arena
// which the next call discards. Inside a computation other threads are at work, and it is not.
class Trap {
public:
    Trap();
    ~Trap();
};

// While one lives, this thread's graphs are built, checked and shown to `see`, but not computed.
// Their result is zeros.
class Rehearsal {
public:
    explicit Rehearsal(std::function<void(ggml_cgraph *)> see);
    ~Rehearsal();
};

// While one lives, this thread's graphs are computed in pieces that end at the wanted nodes. So
// `visit` has such a node before anything has read it, and while no other thread is at work.
struct Stops {
    Stops(std::function<bool(const ggml_tensor *)> wanted,
          std::function<void(ggml_tensor *)> visit);
    ~Stops();

    const std::function<bool(const ggml_tensor *)> wanted;
    const std::function<void(ggml_tensor *)> visit;
};

// Whether a number is among a graph's scalar inputs.
bool takes_scalar(ggml_cgraph *graph, float value);

// Whether a scaled term is added to something wider, which ggml does by repeating it.
bool tiles_a_scaled_term(ggml_cgraph *graph);

}  // namespace loom
