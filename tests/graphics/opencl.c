// An OpenCL kernel on the first device of the first platform.
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include "tenant.h"

static const char *SOURCE = "kernel void scramble(global uint *results, int steps) {"
                            "    uint value = get_global_id(0);"
                            "    while (steps--) value = (value ^ value >> 15) * 1664525u + 1013904223u;"
                            "    results[get_global_id(0)] = value;"
                            "}";

static cl_device_id device;
static cl_context context;
static cl_command_queue queue;
static cl_kernel kernel;
static cl_mem results, blocks[MOST_BLOCKS];

static const char *start(const char *) {
    cl_platform_id platform;
    MUST(!clGetPlatformIDs(1, &platform, NULL));
    MUST(!clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL));
    MUST(context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL));
    MUST(queue = clCreateCommandQueue(context, device, 0, NULL));
    cl_program program = clCreateProgramWithSource(context, 1, &SOURCE, NULL, NULL);
    MUST(!clBuildProgram(program, 1, &device, "", NULL, NULL));
    MUST(kernel = clCreateKernel(program, "scramble", NULL));
    MUST(results = clCreateBuffer(context, CL_MEM_WRITE_ONLY, THREADS * sizeof(cl_uint), NULL, NULL));
    MUST(!clSetKernelArg(kernel, 0, sizeof results, &results));
    MUST(!clSetKernelArg(kernel, 1, sizeof(cl_int), &(cl_int){STEPS}));
    static char name[256];
    MUST(!clGetDeviceInfo(device, CL_DEVICE_NAME, sizeof name, name, NULL));
    return name;
}

static uint64_t heap_bytes(void) {
    cl_ulong bytes;
    MUST(!clGetDeviceInfo(device, CL_DEVICE_GLOBAL_MEM_SIZE, sizeof bytes, &bytes, NULL));
    return bytes;
}

static bool take(unsigned block) {
    cl_int error;
    blocks[block] = clCreateBuffer(context, CL_MEM_READ_WRITE, BLOCK, NULL, &error);
    // The driver finds memory for a buffer only when it is used.
    if (!error) error = clEnqueueFillBuffer(queue, blocks[block], &block, sizeof block, 0, BLOCK, 0, NULL, NULL);
    if (!error) error = clFinish(queue);
    MUST(!error || error == CL_MEM_OBJECT_ALLOCATION_FAILURE || error == CL_OUT_OF_RESOURCES);
    if (error && blocks[block]) give_back(block);
    return !error;
}

static void give_back(unsigned block) { clReleaseMemObject(blocks[block]); }

static void run_batch(void) {
    MUST(!clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &(size_t){THREADS}, NULL, 0, NULL, NULL));
    MUST(!clFinish(queue));
}

static bool batch_was_right(void) {
    cl_uint value;
    MUST(!clEnqueueReadBuffer(queue, results, CL_TRUE, 7 * sizeof value, sizeof value, &value, 0, NULL, NULL));
    return value == scrambled(7);
}
