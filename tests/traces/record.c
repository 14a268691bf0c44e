// Preloaded into a program that runs with no limiter, this writes its requests to the file that TRACE names:
//
//   ioctl FD NUMBER BEFORE AFTER PARAMS_BEFORE PARAMS_AFTER    structs as SIZE:HEX with no zeros at the end
//   map ADDRESS LENGTH                                         an mmap of the UVM device
//   unmap ADDRESS LENGTH                                       an munmap, or a fixed mapping, of 2 MiB or more
//   close FD                                                   of a descriptor that memory was exported to
//
// It keeps only the kinds of request that bear on memory and channels, and shares no code with the limiter.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { FREE = 0x29, CONTROL = 0x2a, ALLOC = 0x2b, DUPLICATE = 0x34, SHARE = 0x35, HEAP = 0x4a };
enum { MAP_FIXED_FLAG = 0x10, MOST_BYTES = 4096, MOST_FDS = 4096 };
// A channel's parameters, as far as its engine.
enum { CHANNEL_BYTES = 140 };

static int trace = -1, uvm = -2;
static char exported[MOST_FDS];

__attribute__((constructor)) static void start(void) {
    trace = open(getenv("TRACE"), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0644);
    unsetenv("LD_PRELOAD");
}

static uint32_t word(const void *request, size_t offset) { return *(const uint32_t *)((const char *)request + offset); }

static void spell(char *text, unsigned char *bytes, size_t size) {
    text += sprintf(text, "%zu:", size);
    while (size > 0 && bytes[size - 1] == 0) size--;
    for (size_t i = 0; i < size; i++) text += sprintf(text, "%02x", bytes[i]);
}

// How much of a request's parameters to keep, or -1 to leave the request out.
static long kept(unsigned number, const void *request) {
    if (number == ALLOC) {
        uint32_t class = word(request, 12);
        return class == 0x40 ? 128 : class == 0xa06c ? 20 : (class & 0xff) == 0x6f ? CHANNEL_BYTES : 0;
    }
    if (number == CONTROL) {
        uint32_t command = word(request, 8), schedules = command == 0xa06c0101 || command == 0xa06f0103;
        return command >> 8 == 0x3d || command == 0x2080014a || command == 0x20801303 || schedules
                   ? (long)word(request, 24)
                   : -1;
    }
    return number == FREE || number == DUPLICATE || number == SHARE || number == HEAP ? 0 : -1;
}

int ioctl(int fd, unsigned long code, void *request) {
    unsigned number = code & 0xff, size = code >> 16 & 0x3fff;
    if ((uint32_t)code == 0x30000001) uvm = fd;
    long params_size = (code >> 8 & 0xff) == 'F' ? kept(number, request) : -1;
    if (params_size < 0 || params_size > MOST_BYTES) return syscall(SYS_ioctl, fd, code, request);

    void *params = params_size ? *(void **)((char *)request + 16) : NULL;
    char text[4][2 * MOST_BYTES + 16];
    spell(text[0], request, size);
    spell(text[2], params, params_size);
    int result = syscall(SYS_ioctl, fd, code, request), error = errno;
    spell(text[1], request, size);
    spell(text[3], params, params_size);
    if (number == CONTROL && word(request, 8) == 0x3d05) exported[word(params, 16) % MOST_FDS] = 1;
    if (number == CONTROL && word(request, 8) == 0x3d0b) exported[word(params, 0) % MOST_FDS] = 1;
    // An answer that changed nothing is written as "=".
    dprintf(trace, "ioctl %d %u %s %s %s %s\n", fd, number, text[0], strcmp(text[0], text[1]) ? text[1] : "=", text[2],
            strcmp(text[2], text[3]) ? text[3] : "=");
    errno = error;
    return result;
}

void *mmap(void *at, size_t length, int access, int flags, int fd, off_t offset) {
    void *start = (void *)syscall(SYS_mmap, at, length, access, flags, fd, offset);
    if (start != (void *)-1 && uvm >= 0 && length >= 2 << 20 && (fd == uvm || flags & MAP_FIXED_FLAG))
        dprintf(trace, "%s %lu %zu\n", fd == uvm ? "map" : "unmap", (unsigned long)start, length);
    return start;
}

int munmap(void *at, size_t length) {
    if (uvm >= 0 && length >= 2 << 20) dprintf(trace, "unmap %lu %zu\n", (unsigned long)at, length);
    return syscall(SYS_munmap, at, length);
}

int close(int fd) {
    if (fd >= 0 && exported[fd % MOST_FDS]) {
        exported[fd % MOST_FDS] = 0;
        dprintf(trace, "close %d\n", fd);
    }
    return syscall(SYS_close, fd);
}
