// Included before each of upstream's files, in place of a patch.

#pragma once

#include <cstdio>
#include <thread>

// Every graph goes through graphs.cpp.
#define ggml_backend_graph_compute loom_graph_compute

// Standard output is the caller's, and upstream prints to it even when given a progress callback.
#define printf(...) snprintf(nullptr, 0, __VA_ARGS__)

// The loader looks in on its threads five times a second, which is most of what a LoRA costs.
#define sleep_for(...) sleep_for(std::chrono::milliseconds(2))
