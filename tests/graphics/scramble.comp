#version 450
// `scrambled` of tenant.h, for Vulkan.
layout(local_size_x = 256) in;
layout(binding = 0) buffer Results { uint results[]; };
layout(push_constant) uniform Batch { int steps; };

void main() {
    uint value = gl_GlobalInvocationID.x;
    for (int step = 0; step < steps; step++) value = (value ^ value >> 15) * 1664525u + 1013904223u;
    // The results lie in host memory, so few are written. The test of the value keeps the other threads' work.
    if (gl_GlobalInvocationID.x == 7) results[0] = value;
    else if (value == 0) results[1] = value;
}
