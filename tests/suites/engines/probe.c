/* Built against each C library. With no argument it only greets. With one, it allocates 1 GiB twice and prints CUDA's
 * codes. The system's headers are newer than some of those libraries, so it declares what it uses. */
int printf(const char *format, ...);
void *dlopen(const char *name, int flags);
void *dlsym(void *library, const char *name);

#define RTLD_NOW 2
#define CALL(name, ...) ((int (*)(void *, ...))dlsym(cuda, name))(__VA_ARGS__)

int main(int argc, char **argv) {
    if (argc < 2)
        return printf("hello\n") < 0;

    void *cuda = dlopen(argv[1], RTLD_NOW), *context, *block;
    if (!cuda || CALL("cuInit", (void *)0) || CALL("cuDevicePrimaryCtxRetain", &context, 0) || CALL("cuCtxSetCurrent", context))
        return 1;
    printf("%d ", CALL("cuMemAlloc_v2", &block, 1ul << 30));
    printf("%d\n", CALL("cuMemAlloc_v2", &block, 1ul << 30));
    return 0;
}
