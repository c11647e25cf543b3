// Vulkan's compute pipelines. Binding 0 is the parameters, and bound slots follow it.

#include "anygpu_vulkan.h"

enum { HEADER_WORDS = 5, OP_ENTRY_POINT = 15, OP_EXECUTION_MODE = 16, OP_CAPABILITY = 17 };

// A shader with the capability `trigger` declares this execution mode for floats of some width, if
// these words of the device's float controls have these values.
static const struct {
    uint32_t trigger, mode, capability, width;
    bool is_for_subnormals;
    struct {
        uint32_t word, value;
    } needs[4];
} float_modes[] = {AGPU_FLOAT_MODES};

anygpu_status agpu_vulkan_create_layouts(agpu_vulkan *vk) {
    VkDescriptorSetLayoutBinding bindings[1 + AGPU_MOST_BINDINGS];
    for (uint32_t i = 0; i < COUNT(bindings); i++) {
        uint32_t type =
            i ? VK_DESCRIPTOR_TYPE_STORAGE_BUFFER : VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC;
        bindings[i] = (VkDescriptorSetLayoutBinding){i, type, 1, VK_SHADER_STAGE_COMPUTE_BIT, NULL};
    }
    UP_TO(is_addressed, 2) {
        VkDescriptorSetLayoutCreateInfo set = {TYPE(DescriptorSetLayoutCreateInfo),
                                               .bindingCount = is_addressed ? 1 : COUNT(bindings),
                                               .pBindings = bindings};
        VkPipelineLayoutCreateInfo info = {TYPE(PipelineLayoutCreateInfo), .setLayoutCount = 1,
                                           .pSetLayouts = &vk->set_layouts[is_addressed]};
        TRY(CREATE(DescriptorSetLayout, &set, &vk->set_layouts[is_addressed]));
        TRY(CREATE(PipelineLayout, &info, &vk->layouts[is_addressed]));
    }
    return ANYGPU_OK;
}

static bool applies(const agpu_vulkan *vk, size_t row) {
    UP_TO(i, COUNT(float_modes[row].needs)) {
        uint32_t word = float_modes[row].needs[i].word;
        if (word && agpu_element(&vk->floats, 4, word) != float_modes[row].needs[i].value)
            return false;
    }
    return !(float_modes[row].is_for_subnormals && vk->quirks->keeps_subnormals);
}

// Adds the execution modes that hold the driver to IEEE 754, as far as it offers them.
static anygpu_status create_module(agpu_vulkan *vk, const agpu_build *build, uint64_t *module) {
    const uint32_t *code = build->code;
    size_t rows[COUNT(float_modes)], count = 0, at = HEADER_WORDS;
    for (; (code[at] & UINT16_MAX) != OP_ENTRY_POINT; at += code[at] >> 16)
        UP_TO(row, (code[at] & UINT16_MAX) == OP_CAPABILITY ? COUNT(float_modes) : 0)
            if (float_modes[row].trigger == code[at + 1] && applies(vk, row)) rows[count++] = row;
    size_t words = build->code_size / sizeof *code, rest = at + (code[at] >> 16);
    uint32_t *amended, *end;
    TRY(NEW(amended, words + 6 * count));
    end = amended;
    UP_TO(i, words) {
        UP_TO(j, i == HEADER_WORDS ? count : 0)
            *end++ = 2 << 16 | OP_CAPABILITY, *end++ = float_modes[rows[j]].capability;
        UP_TO(j, i == rest ? count : 0) {
            *end++ = 4 << 16 | OP_EXECUTION_MODE, *end++ = code[at + 2];
            *end++ = float_modes[rows[j]].mode, *end++ = float_modes[rows[j]].width;
        }
        *end++ = code[i];
    }
    VkShaderModuleCreateInfo info = {TYPE(ShaderModuleCreateInfo),
                                     .codeSize = (size_t)(end - amended) * sizeof *end,
                                     .pCode = amended};
    anygpu_status status = CREATE(ShaderModule, &info, module);
    free(amended);
    return status;
}

static anygpu_status specialise(agpu_vulkan *vk, const agpu_build *build, uint64_t module,
                                uint64_t cache, uint64_t *pipeline) {
    const agpu_shader *shader = build->shader;
    VkSpecializationMapEntry *entries;
    TRY(NEW(entries, shader->constants.count));
    EACH(i, shader->constants)
        entries[i] = (VkSpecializationMapEntry){(uint32_t)i, (uint32_t)i * 4, 4};
    VkSpecializationInfo constants = {shader->constants.count, entries,
                                      shader->constants.count * sizeof(uint32_t),
                                      shader->constants.items};
    VkPipelineShaderStageRequiredSubgroupSizeCreateInfo pinned = {
        TYPE(PipelineShaderStageRequiredSubgroupSizeCreateInfo),
        .requiredSubgroupSize = shader->subgroup};
    VkComputePipelineCreateInfo info = {TYPE(ComputePipelineCreateInfo),
                                        .layout = vk->layouts[build->is_addressed]};
    info.stage = (VkPipelineShaderStageCreateInfo){
        TYPE(PipelineShaderStageCreateInfo),
        .pNext = shader->subgroup && vk->pins_subgroups ? &pinned : NULL,
        .flags = shader->subgroup && vk->quirks->full_subgroups
                     ? VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
                     : 0,
        .stage = VK_SHADER_STAGE_COMPUTE_BIT,
        .module = module,
        .pName = "main",
        .pSpecializationInfo = &constants};
    anygpu_status status =
        CALL(CreateComputePipelines, vk->device, cache, 1, &info, NULL, pipeline);
    free(entries);
    return status;
}

// Each pipeline has a cache of its own, so that a start reads only what it needs.
anygpu_status agpu_vulkan_create_pipeline(agpu_device *device, agpu_build *build,
                                          uint64_t *pipeline) {
    agpu_vulkan *vk = device->native;
    uint64_t module = 0, cache = 0;
    VkPipelineCacheCreateInfo info = {TYPE(PipelineCacheCreateInfo),
                                      .initialDataSize = build->cached_size,
                                      .pInitialData = build->cached};
    anygpu_status status = create_module(vk, build, &module);
    if (!status && build->is_kept) status = CREATE(PipelineCache, &info, &cache);
    if (!status) status = specialise(vk, build, module, cache, pipeline);
    if (!status && cache && !build->cached &&
        !vk->GetPipelineCacheData(vk->device, cache, &build->fresh_size, NULL) &&
        !NEW(build->fresh, build->fresh_size) &&
        vk->GetPipelineCacheData(vk->device, cache, &build->fresh_size, build->fresh))
        build->fresh_size = 0;
    DESTROY(PipelineCache, cache), DESTROY(ShaderModule, module);
    return status;
}
