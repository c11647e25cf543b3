// A compiled model, as the exporter prints it. The Python package `anygpu.module` has the same
// parts under the same names.

#ifndef ANYGPU_MODULE_H
#define ANYGPU_MODULE_H

#include <stdbool.h>
#include <string.h>

#include "anygpu.h"
#include "anygpu_constants.h"

#define AGPU_LIST(Item) \
    struct { \
        uint32_t count; \
        const Item *items; \
    }
#define AGPU_NONE UINT32_MAX

enum { AGPU_VULKAN, AGPU_D3D12 };

typedef AGPU_LIST(uint32_t) agpu_indices;
typedef AGPU_LIST(int64_t) agpu_numbers;

// Bytes as a raw DEFLATE stream, in little-endian words.
typedef struct {
    uint32_t size;
    agpu_indices words;
} agpu_blob;

// Computes a table of integers: a stage's symbols, then `numbers`, then one for each step. A
// "place" is an index into that table.
typedef struct {
    agpu_numbers numbers;
    agpu_indices steps; // each is an operation and two places
    agpu_indices tests; // places; it holds if none of them is 0
} agpu_sizes;

typedef struct {
    uint64_t key; // in the cache
    const agpu_blob *code;
    agpu_indices constants;
    uint32_t subgroup;
} agpu_shader;

// A slot is the index of an argument, a weight or a region, times 4, plus its kind.
enum { AGPU_ARGUMENT, AGPU_WEIGHT, AGPU_REGION, AGPU_STATUS, AGPU_SLOT_KINDS };

typedef struct {
    uint32_t shader, level, groups, cost;
    uint16_t slots, parameters; // how many of the plan's `entries` are its own
} agpu_dispatch;

typedef struct {
    const char *message;
    bool is_overflow;
} agpu_check;

typedef struct {
    agpu_sizes required, preferred, sizes;
    agpu_numbers limits;  // pairs of a place and its greatest magnitude
    agpu_indices regions; // of scratch: pairs of places, for an offset and a size
    uint32_t scratch;
    bool reads_outputs;
    agpu_indices shaders, entries;
    AGPU_LIST(agpu_dispatch) dispatches;
    AGPU_LIST(agpu_check) checks;
} agpu_plan;

typedef AGPU_LIST(agpu_plan) agpu_function;

// Bytes in the file of weights or, if they are not the user's, in a blob.
typedef struct {
    uint64_t offset, size, checksum[2];
    const agpu_blob *blob;
} agpu_source;

typedef struct {
    uint64_t size;
    agpu_indices sources;
    const agpu_function *packer; // without one, the only source is copied
} agpu_weight;

// One of a run's values. In a stage's inputs, a size below 0 is the symbol ~size. In its outputs,
// sizes are places among its guards.
typedef struct {
    uint32_t value, item_size;
    agpu_numbers shape;
    uint32_t result;       // which of the model's outputs it is, if it may be written in its place
    uint32_t weight;       // that holds it, if it is a constant
    agpu_numbers elements; // of a small constant, or those that a stage relies on
    agpu_indices symbols;  // that each such element gives its value to, if any
} agpu_operand;

typedef AGPU_LIST(agpu_operand) agpu_operands;
typedef struct agpu_block agpu_block;

// A value that a loop takes apart or puts together.
typedef struct {
    agpu_operand whole; // with the shape that it has after no iteration
    uint32_t part;
    int32_t axis;
    bool is_reversed;
} agpu_sliced;

// A loop. Without a body, it only gives the `initial` values the names in `final`.
typedef struct {
    const char *node;
    const agpu_block *body;
    uint32_t limit, condition, counter, going_in, going_out;
    bool is_counted;
    agpu_indices initial, arguments, results, final; // each has an item for each state
    AGPU_LIST(agpu_sliced) scanned, stacked;
} agpu_step;

typedef struct {
    uint32_t number; // among a profile's functions, unless it has its own
    const agpu_function *function;
    uint32_t symbols, seed;
    agpu_operands inputs, known, outputs, constants;
    agpu_sizes guards;
    AGPU_LIST(char *const) refusals; // for each guard: what the model asks for, or NULL
    AGPU_LIST(agpu_step) steps;
    agpu_indices dead; // values that the rest does not read
    const agpu_block *rest;
} agpu_stage;

struct agpu_block {
    agpu_indices known; // values whose elements decide between its stages
    AGPU_LIST(agpu_stage) stages;
};

// Every `stride`-th element of a value must lie between two int64, in the order of floats' bits.
typedef struct {
    uint32_t value, stride;
    const agpu_blob *bounds;
} agpu_expected;

typedef struct {
    const char *name;
    const agpu_block *block, *rival; // it must be faster than its rival
    AGPU_LIST(agpu_expected) expected;
} agpu_test;

typedef struct {
    uint32_t m, n, k, operand, accumulator;
} agpu_matrix;

// The model for one class of GPUs.
typedef struct {
    const char *name;
    uint64_t key;
    uint32_t api, features, threads, shared_memory, subgroup, registers, cores;
    bool is_wide; // it stores nothing in float16 that the model does not give out so
    AGPU_LIST(agpu_matrix) matrices;
    AGPU_LIST(agpu_function *const) functions;
    agpu_indices weights, packer_shaders, test_weights, test_shaders;
    AGPU_LIST(agpu_test) tests;
} agpu_profile;

typedef struct {
    anygpu_info info;
    uint32_t value;
    uint32_t carried;     // the output that becomes this input, or the input that this one becomes
    uint32_t dxgi_format; // of a picture that a texture can hold
    const agpu_block *repitch; // copies value 0 to value 2, with rows as long as those of value 1
} agpu_port;

typedef AGPU_LIST(agpu_port) agpu_ports;
typedef int64_t (*agpu_scalar_pointer)(int64_t, int64_t);

struct anygpu_model {
    const char *name;
    uint64_t identity[2], file_size; // of its weights
    float small_input;               // an input that stays below this needs a wide profile
    uint32_t values, most_places, most_arguments;
    agpu_ports inputs, outputs;
    const agpu_block *block;
    AGPU_LIST(agpu_profile) profiles; // the best first
    AGPU_LIST(agpu_shader) shaders;
    AGPU_LIST(agpu_source) sources;
    AGPU_LIST(agpu_weight) weights;
    const agpu_scalar_pointer *scalar_functions;
};

// For the scalar functions, which hold a float as the bits of a double.
int64_t agpu_bits(double number);
double agpu_real(int64_t bits);
int64_t agpu_truncate(double number);
double agpu_rint(double number);
uint64_t agpu_power(int64_t base, int64_t exponent);

#endif
