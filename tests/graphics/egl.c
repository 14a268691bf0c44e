// OpenGL with no display: a fragment shader over a square of THREADS pixels. A block is a texture.
#define GL_GLEXT_PROTOTYPES
#include <EGL/egl.h>
#include <EGL/eglext.h>
#include <GL/gl.h>

#include "tenant.h"

enum { SIDE = 1024, BLOCK_SIDE = 4096 };

static const char *const VERTICES =
    "#version 330\n"
    "void main() { gl_Position = vec4(gl_VertexID % 2 * 4 - 1, gl_VertexID / 2 * 4 - 1, 0, 1); }";
static const char *const FRAGMENTS =
    "#version 330\n"
    "uniform int steps; out uint value;"
    "void main() {"
    "    value = uint(gl_FragCoord.y) * 1024u + uint(gl_FragCoord.x);"
    "    for (int step = 0; step < steps; step++) value = (value ^ value >> 15) * 1664525u + 1013904223u;"
    "}";

static GLuint blocks[MOST_BLOCKS];

static GLuint texture(GLsizei side) {
    GLuint made;
    glCreateTextures(GL_TEXTURE_2D, 1, &made);
    glTextureStorage2D(made, 1, GL_R32UI, side, side);
    return made;
}

static void attach(GLuint program, GLenum kind, const char *source) {
    GLuint shader = glCreateShader(kind);
    glShaderSource(shader, 1, &source, NULL);
    glCompileShader(shader);
    glAttachShader(program, shader);
}

static const char *start(const char *) {
    PFNEGLQUERYDEVICESEXTPROC list_devices = (PFNEGLQUERYDEVICESEXTPROC)eglGetProcAddress("eglQueryDevicesEXT");
    EGLDeviceEXT card;
    EGLint count;
    MUST(list_devices && list_devices(1, &card, &count) && count == 1);
    EGLDisplay display = eglGetPlatformDisplay(EGL_PLATFORM_DEVICE_EXT, card, NULL);
    MUST(eglInitialize(display, NULL, NULL));
    MUST(eglBindAPI(EGL_OPENGL_API));
    EGLint version[] = {EGL_CONTEXT_MAJOR_VERSION, 4, EGL_CONTEXT_MINOR_VERSION, 5, EGL_NONE};
    EGLContext context = eglCreateContext(display, EGL_NO_CONFIG_KHR, EGL_NO_CONTEXT, version);
    MUST(context && eglMakeCurrent(display, EGL_NO_SURFACE, EGL_NO_SURFACE, context));

    GLuint target, no_vertices, program = glCreateProgram();
    glGenFramebuffers(1, &target);
    glBindFramebuffer(GL_FRAMEBUFFER, target);
    glFramebufferTexture(GL_FRAMEBUFFER, GL_COLOR_ATTACHMENT0, texture(SIDE), 0);
    glViewport(0, 0, SIDE, SIDE);
    glGenVertexArrays(1, &no_vertices);
    glBindVertexArray(no_vertices);
    attach(program, GL_VERTEX_SHADER, VERTICES);
    attach(program, GL_FRAGMENT_SHADER, FRAGMENTS);
    glLinkProgram(program);
    glUseProgram(program);
    glUniform1i(glGetUniformLocation(program, "steps"), STEPS);
    MUST(!glGetError());
    return (const char *)glGetString(GL_RENDERER);
}

static uint64_t heap_bytes(void) {
    GLint kib = 0;
    glGetIntegerv(GL_GPU_MEMORY_INFO_DEDICATED_VIDMEM_NVX, &kib);
    return glGetError() ? 0 : (uint64_t)kib << 10;
}

static bool take(unsigned block) {
    blocks[block] = texture(BLOCK_SIDE);
    // The driver finds memory for a texture only when it is used.
    glClearTexImage(blocks[block], 0, GL_RED_INTEGER, GL_UNSIGNED_INT, &block);
    glFinish();
    GLenum error = glGetError();
    MUST(error == GL_NO_ERROR || error == GL_OUT_OF_MEMORY);
    while (glGetError()) continue;
    return error == GL_NO_ERROR;
}

static void give_back(unsigned block) {
    glDeleteTextures(1, &blocks[block]);
    glFinish();
}

static void run_batch(void) {
    glDrawArrays(GL_TRIANGLES, 0, 3);
    glFinish();
}

static bool batch_was_right(void) {
    GLuint value = 0;
    glReadPixels(7, 0, 1, 1, GL_RED_INTEGER, GL_UNSIGNED_INT, &value);
    return value == scrambled(7);
}
