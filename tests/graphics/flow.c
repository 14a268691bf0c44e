// NVIDIA's optical flow, version 2.0 of its API, between a frame of noise and the same moved sideways. It runs on an
// engine of its own. A block is one of the API's buffers.
#include <dlfcn.h>

#include "tenant.h"

enum { VERSION = 0x20, SIDE = 512, BLOCK_SIDE = 8192, GRID = 4, SHIFT = 4 };
enum { INPUT = 1, OUTPUT = 2, GREY = 1, VECTORS = 5, DEVICE_POINTER = 2, OPTICAL_FLOW = 1, SLOW = 5 };

static struct {
    int (*create)(), (*init)(), (*create_buffer)(), (*array)();
    uint64_t (*address)(void *);
    int (*strides)(), (*set_streams)(), (*execute)(), (*destroy_buffer)(), (*others[16])();
} api;
static void *cuda, *session, *frames[2], *vectors, *blocks[MOST_BLOCKS];

#define CALL(library, name, ...) ((int (*)())dlsym(library, #name))(__VA_ARGS__)

static bool make_buffer(void **buffer, uint32_t side, uint32_t usage, uint32_t format) {
    return !api.create_buffer(session, (uint32_t[]){side, side, usage, format}, DEVICE_POINTER, buffer);
}

static uint64_t row_address(void *buffer, unsigned row) {
    uint32_t strides[16];
    MUST(!api.strides(buffer, strides));
    return api.address(buffer) + (uint64_t)row * strides[0];
}

static const char *start(const char *) {
    void *context, *library = dlopen("libnvidia-opticalflow.so.1", RTLD_NOW);
    MUST(library && (cuda = dlopen("libcuda.so.1", RTLD_NOW)));
    MUST(!CALL(cuda, cuInit, 0) && !CALL(cuda, cuDevicePrimaryCtxRetain, &context, 0));
    MUST(!CALL(cuda, cuCtxSetCurrent, context));
    MUST(!CALL(library, NvOFAPICreateInstanceCuda, VERSION, &api));
    MUST(!api.create(context, &session));
    MUST(!api.init(session, (uint32_t[32]){SIDE, SIDE, GRID, 0, OPTICAL_FLOW, SLOW}));
    MUST(make_buffer(&frames[0], SIDE, INPUT, GREY) && make_buffer(&frames[1], SIDE, INPUT, GREY));
    MUST(make_buffer(&vectors, SIDE / GRID, OUTPUT, VECTORS));
    for (unsigned row = 0; row < SIDE; row++) {
        unsigned char pixels[SIDE + SHIFT];
        srand(row / 4);
        for (unsigned x = 0; x < sizeof pixels; x++) pixels[x] = x % 4 ? pixels[x - 1] : rand();
        MUST(!CALL(cuda, cuMemcpyHtoD_v2, row_address(frames[0], row), pixels + SHIFT, (size_t)SIDE));
        MUST(!CALL(cuda, cuMemcpyHtoD_v2, row_address(frames[1], row), pixels, (size_t)SIDE));
    }
    static char name[256];
    MUST(!CALL(cuda, cuDeviceGetName, name, sizeof name, 0));
    return name;
}

static uint64_t heap_bytes(void) {
    size_t bytes;
    MUST(!CALL(cuda, cuDeviceTotalMem_v2, &bytes, 0));
    return bytes;
}

static bool take(unsigned block) { return make_buffer(&blocks[block], BLOCK_SIDE, INPUT, GREY); }

static void give_back(unsigned block) { MUST(!api.destroy_buffer(blocks[block])); }

static void run_batch(void) {
    MUST(!api.execute(session, (void *[16]){frames[0], frames[1]}, (void *[16]){vectors}));
    MUST(!CALL(cuda, cuCtxSynchronize));
}

static bool batch_was_right(void) {
    // In 32nds of a pixel.
    int16_t vector[2];
    unsigned middle = SIDE / GRID / 2;
    MUST(!CALL(cuda, cuMemcpyDtoH_v2, vector, row_address(vectors, middle) + middle * sizeof vector, sizeof vector));
    return abs(vector[0] - 32 * SHIFT) <= 32 && abs(vector[1]) <= 32;
}
