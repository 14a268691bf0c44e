// A compute shader on the queue that also draws or, with the argument `compute`, on one that only computes.
#include <vulkan/vulkan.h>

#include "scramble.h"
#include "tenant.h"

#define INFO(kind) .sType = VK_STRUCTURE_TYPE_##kind##_INFO

static VkPhysicalDeviceMemoryProperties memory;
static VkDevice device;
static VkQueue queue;
static VkCommandBuffer commands;
static VkDeviceMemory blocks[MOST_BLOCKS];
static uint32_t *results;

static uint32_t memory_type(uint32_t allowed, VkMemoryPropertyFlags wanted) {
    uint32_t type = 0;
    while (!(allowed >> type & 1) || (memory.memoryTypes[type].propertyFlags & wanted) != wanted)
        MUST(++type < memory.memoryTypeCount);
    return type;
}

static uint32_t queue_family(VkPhysicalDevice card, VkQueueFlags wanted) {
    VkQueueFamilyProperties families[16];
    uint32_t count = 16, family = 0;
    vkGetPhysicalDeviceQueueFamilyProperties(card, &count, families);
    while ((families[family].queueFlags & (VK_QUEUE_GRAPHICS_BIT | VK_QUEUE_COMPUTE_BIT)) != wanted)
        MUST(++family < count);
    return family;
}

static VkDescriptorSet bind_results(VkDescriptorSetLayout layout) {
    VkBuffer buffer;
    VkBufferCreateInfo about = {INFO(BUFFER_CREATE), .size = 256, .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT};
    MUST(!vkCreateBuffer(device, &about, NULL, &buffer));
    VkMemoryRequirements needs;
    vkGetBufferMemoryRequirements(device, buffer, &needs);
    VkMemoryPropertyFlags readable = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    uint32_t type = memory_type(needs.memoryTypeBits, readable);
    VkMemoryAllocateInfo wanted = {INFO(MEMORY_ALLOCATE), NULL, needs.size, type};
    VkDeviceMemory block;
    MUST(!vkAllocateMemory(device, &wanted, NULL, &block));
    MUST(!vkBindBufferMemory(device, buffer, block, 0));
    MUST(!vkMapMemory(device, block, 0, VK_WHOLE_SIZE, 0, (void **)&results));

    VkDescriptorPool pool;
    VkDescriptorPoolSize size = {VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1};
    VkDescriptorPoolCreateInfo one = {INFO(DESCRIPTOR_POOL_CREATE), .maxSets = 1, 1, &size};
    MUST(!vkCreateDescriptorPool(device, &one, NULL, &pool));
    VkDescriptorSet set;
    VkDescriptorSetAllocateInfo from_pool = {INFO(DESCRIPTOR_SET_ALLOCATE), NULL, pool, 1, &layout};
    MUST(!vkAllocateDescriptorSets(device, &from_pool, &set));
    VkDescriptorBufferInfo whole = {buffer, 0, VK_WHOLE_SIZE};
    VkWriteDescriptorSet write = {VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET, .dstSet = set, .descriptorCount = 1,
                                  .descriptorType = size.type, .pBufferInfo = &whole};
    vkUpdateDescriptorSets(device, 1, &write, 0, NULL);
    return set;
}

static void record_batch(uint32_t family) {
    VkDescriptorSetLayout set_layout;
    VkDescriptorSetLayoutBinding binding = {0, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT};
    VkDescriptorSetLayoutCreateInfo bindings = {INFO(DESCRIPTOR_SET_LAYOUT_CREATE), .bindingCount = 1, &binding};
    MUST(!vkCreateDescriptorSetLayout(device, &bindings, NULL, &set_layout));
    VkDescriptorSet set = bind_results(set_layout);

    int32_t steps = STEPS;
    VkPushConstantRange constant = {VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof steps};
    VkPipelineLayoutCreateInfo inputs = {INFO(PIPELINE_LAYOUT_CREATE), .setLayoutCount = 1, &set_layout, 1, &constant};
    VkShaderModuleCreateInfo code = {INFO(SHADER_MODULE_CREATE), .codeSize = sizeof scramble, scramble};
    VkComputePipelineCreateInfo program = {
        INFO(COMPUTE_PIPELINE_CREATE),
        .stage = {INFO(PIPELINE_SHADER_STAGE_CREATE), .stage = VK_SHADER_STAGE_COMPUTE_BIT, .pName = "main"}};
    MUST(!vkCreatePipelineLayout(device, &inputs, NULL, &program.layout));
    MUST(!vkCreateShaderModule(device, &code, NULL, &program.stage.module));
    VkPipeline pipeline;
    MUST(!vkCreateComputePipelines(device, VK_NULL_HANDLE, 1, &program, NULL, &pipeline));

    VkCommandPoolCreateInfo pool = {INFO(COMMAND_POOL_CREATE), .queueFamilyIndex = family};
    VkCommandBufferAllocateInfo one = {INFO(COMMAND_BUFFER_ALLOCATE), .commandBufferCount = 1};
    MUST(!vkCreateCommandPool(device, &pool, NULL, &one.commandPool));
    MUST(!vkAllocateCommandBuffers(device, &one, &commands));
    MUST(!vkBeginCommandBuffer(commands, &(VkCommandBufferBeginInfo){INFO(COMMAND_BUFFER_BEGIN)}));
    vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
    vkCmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, program.layout, 0, 1, &set, 0, NULL);
    vkCmdPushConstants(commands, program.layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof steps, &steps);
    vkCmdDispatch(commands, THREADS / 256, 1, 1);
    VkMemoryBarrier to_host = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, VK_ACCESS_SHADER_WRITE_BIT,
                               VK_ACCESS_HOST_READ_BIT};
    vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &to_host, 0,
                         NULL, 0, NULL);
    MUST(!vkEndCommandBuffer(commands));
}

static const char *start(const char *variant) {
    VkInstance instance;
    VkApplicationInfo application = {INFO(APPLICATION), .apiVersion = VK_API_VERSION_1_1};
    VkInstanceCreateInfo about = {INFO(INSTANCE_CREATE), .pApplicationInfo = &application};
    MUST(!vkCreateInstance(&about, NULL, &instance));
    VkPhysicalDevice card;
    uint32_t count = 1;
    MUST(vkEnumeratePhysicalDevices(instance, &count, &card) >= 0 && count == 1);
    vkGetPhysicalDeviceMemoryProperties(card, &memory);

    VkQueueFlags draws = strcmp(variant, "compute") ? VK_QUEUE_GRAPHICS_BIT : 0;
    uint32_t family = queue_family(card, VK_QUEUE_COMPUTE_BIT | draws);
    VkDeviceQueueCreateInfo queues = {INFO(DEVICE_QUEUE_CREATE), .queueFamilyIndex = family, 1, &(float){1}};
    VkDeviceCreateInfo one_queue = {INFO(DEVICE_CREATE), .queueCreateInfoCount = 1, &queues};
    MUST(!vkCreateDevice(card, &one_queue, NULL, &device));
    vkGetDeviceQueue(device, family, 0, &queue);
    record_batch(family);

    static VkPhysicalDeviceProperties properties;
    vkGetPhysicalDeviceProperties(card, &properties);
    return properties.deviceName;
}

static uint32_t on_card(void) { return memory_type(~0u, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT); }

static uint64_t heap_bytes(void) { return memory.memoryHeaps[memory.memoryTypes[on_card()].heapIndex].size; }

static bool take(unsigned block) {
    VkMemoryAllocateInfo wanted = {INFO(MEMORY_ALLOCATE), NULL, BLOCK, on_card()};
    VkResult result = vkAllocateMemory(device, &wanted, NULL, &blocks[block]);
    MUST(result == VK_SUCCESS || result == VK_ERROR_OUT_OF_DEVICE_MEMORY);
    return result == VK_SUCCESS;
}

static void give_back(unsigned block) { vkFreeMemory(device, blocks[block], NULL); }

static void run_batch(void) {
    results[0] = 0;
    MUST(!vkQueueSubmit(queue, 1, &(VkSubmitInfo){INFO(SUBMIT), .commandBufferCount = 1, &commands}, VK_NULL_HANDLE));
    MUST(!vkQueueWaitIdle(queue));
}

static bool batch_was_right(void) { return results[0] == scrambled(7); }
