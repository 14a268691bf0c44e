// Tenants that reach the card through other libraries than CUDA. They talk as the workload does: a command a line, and
// a line of JSON for each.
//
//   context             opens the first device, runs one batch and checks its result; gives the device's `name`
//   info                the `total` bytes of the device's heap, or 0 if the API does not say
//   fill MOST           takes up to MOST blocks, and gives the number of `blocks`; error 2 if it was refused
//   free-all
//   work STOP           runs batches until that time of the monotonic clock, and gives the times of their `ends`
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { BLOCK = 64 << 20, MOST_BLOCKS = 4096, OUT_OF_MEMORY = 2 };
// In a batch, each of THREADS takes its own number through STEPS rounds of `scrambled`.
enum { THREADS = 1 << 20, STEPS = 4000 };

// Each tenant defines these.
static const char *start(const char *variant);
static uint64_t heap_bytes(void);
static bool take(unsigned block);
static void give_back(unsigned block);
static void run_batch(void);
static bool batch_was_right(void);

// Answers the open command with the call that failed, and ends the program.
#define MUST(condition) ((condition) ? (void)0 : fail(#condition, __LINE__))

static void fail(const char *call, int line) {
    printf("{\"error\": 1, \"call\": \"%.*s\", \"line\": %d}\n", (int)strcspn(call, "(\""), call, line);
    exit(1);
}

static inline uint32_t scrambled(uint32_t value) {
    for (int step = 0; step < STEPS; step++) value = (value ^ value >> 15) * 1664525u + 1013904223u;
    return value;
}

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static void work(uint64_t stop) {
    // The times are kept until the end, since a full pipe would hold the work up.
    char *ends;
    size_t size;
    FILE *list = open_memstream(&ends, &size);
    for (const char *comma = ""; now() < stop; comma = ",") {
        run_batch();
        fprintf(list, "%s%" PRIu64, comma, now());
    }
    fclose(list);
    MUST(batch_was_right());
    printf("{\"error\": 0, \"ends\": [%s]}\n", ends);
    free(ends);
}

int main(int count, char **arguments) {
    char line[256];
    unsigned blocks = 0;
    uint64_t number;
    setlinebuf(stdout);
    while (fgets(line, sizeof line, stdin)) {
        if (!strcmp(line, "context\n")) {
            const char *name = start(count > 1 ? arguments[1] : "");
            run_batch();
            MUST(batch_was_right());
            printf("{\"error\": 0, \"name\": \"%s\"}\n", name);
        } else if (!strcmp(line, "info\n")) {
            printf("{\"error\": 0, \"total\": %" PRIu64 "}\n", heap_bytes());
        } else if (sscanf(line, "fill %" SCNu64, &number) == 1 && number <= MOST_BLOCKS - blocks) {
            unsigned taken = 0;
            while (taken < number && take(blocks)) taken++, blocks++;
            printf("{\"error\": %d, \"blocks\": %u}\n", taken < number ? OUT_OF_MEMORY : 0, taken);
        } else if (!strcmp(line, "free-all\n")) {
            while (blocks > 0) give_back(--blocks);
            puts("{\"error\": 0}");
        } else if (sscanf(line, "work %" SCNu64, &number) == 1) {
            work(number);
        } else {
            puts("{\"fault\": \"no such command; tests/graphics/tenant.h lists them\"}");
        }
    }
}
