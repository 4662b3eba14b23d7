#include "backends/vulkan/adapter.h"

#include <algorithm>
#include <tuple>

#include "core/error.h"

namespace godwit::vulkan {
namespace {

constexpr const char* kPortabilitySubset = "VK_KHR_portability_subset";
constexpr VkSubgroupFeatureFlags kSubgroupOperations = VK_SUBGROUP_FEATURE_BASIC_BIT |
                                                       VK_SUBGROUP_FEATURE_ARITHMETIC_BIT |
                                                       VK_SUBGROUP_FEATURE_SHUFFLE_BIT;

/// A chain of features, to query or to enable. Those of extensions start outside it.
struct Features {
  Features() {
    extend(head, v11);
    extend(head, v12);
  }
  Features(const Features&) = delete;
  Features& operator=(const Features&) = delete;

  /// What no kernel does without.
  std::array<std::pair<VkBool32*, const char*>, 6> required() {
    return {{{&head.features.shaderInt64, "shaderInt64"},
             {&v11.storageBuffer16BitAccess, "storageBuffer16BitAccess"},
             {&v12.storageBuffer8BitAccess, "storageBuffer8BitAccess"},
             {&v12.scalarBlockLayout, "scalarBlockLayout"},
             {&v12.bufferDeviceAddress, "bufferDeviceAddress"},
             {&v12.timelineSemaphore, "timelineSemaphore"}}};
  }

  VkPhysicalDeviceFeatures2 head{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2};
  VkPhysicalDeviceVulkan11Features v11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES};
  VkPhysicalDeviceVulkan12Features v12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  VkPhysicalDeviceSubgroupSizeControlFeatures subgroups{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES};
  VkPhysicalDeviceShaderIntegerDotProductFeatures dot{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES};
#ifdef VK_KHR_cooperative_matrix
  VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR};
#endif
};

template <class Properties>
Properties query(const Api& api, VkPhysicalDevice physical, VkStructureType type) {
  Properties properties{type};  // NOLINT(bugprone-invalid-enum-default-initialization)
  VkPhysicalDeviceProperties2 head{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &properties};
  api.GetPhysicalDeviceProperties2(physical, &head);
  return properties;
}

#ifdef VK_KHR_cooperative_matrix
/// The largest side that the shaders named *_matrices can use, or 0.
int matrix_side(const Api& api, VkPhysicalDevice physical, int subgroup_size) {
  const auto list = api.find<PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR>(
      "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
  if (!list || subgroup_size > 64) return 0;
  const auto shapes = enumerate<VkCooperativeMatrixPropertiesKHR>(
      [&](uint32_t* count, auto items) { list(physical, count, items); },
      {.sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR,
       .scope = VK_SCOPE_SUBGROUP_KHR});
  for (const uint32_t side : {16, 8}) {
    const auto fits = [side](const auto& shape) {
      return shape.MSize == side && shape.NSize == side && shape.KSize == side &&
             shape.AType == VK_COMPONENT_TYPE_FLOAT16_KHR && shape.BType == shape.AType &&
             shape.CType == VK_COMPONENT_TYPE_FLOAT32_KHR && shape.ResultType == shape.CType &&
             shape.scope == VK_SCOPE_SUBGROUP_KHR;
    };
    if (int(side) <= subgroup_size && std::ranges::any_of(shapes, fits)) return int(side);
  }
  return 0;
}
#endif

/// Fills in what is optional, and returns the first required feature that is missing.
const char* read_features(const Api& api, Adapter& adapter) {
  const auto extensions = enumerate<VkExtensionProperties>([&](uint32_t* count, auto items) {
    api.EnumerateDeviceExtensionProperties(adapter.handle, nullptr, count, items);
  });
  const auto offers = [&](const char* name) { return has_extension(extensions, name); };
  adapter.reports_budget = offers(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
  adapter.is_translated = offers(kPortabilitySubset);
  // Extensions' structures, as a caller's instance may be too old for those of Vulkan 1.3.
  if (offers(VK_KHR_MAINTENANCE_4_EXTENSION_NAME)) {
    const auto buffers = query<VkPhysicalDeviceMaintenance4Properties>(
        api, adapter.handle, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_4_PROPERTIES);
    adapter.largest_allocation =
        std::min<size_t>(adapter.largest_allocation, buffers.maxBufferSize);
  }

  Features has;
  if (offers(VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME)) extend(has.head, has.subgroups);
  if (offers(VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME)) extend(has.head, has.dot);
#ifdef VK_KHR_cooperative_matrix
  if (offers(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME)) extend(has.head, has.matrices);
#endif
  api.GetPhysicalDeviceFeatures2(adapter.handle, &has.head);

  adapter.full_subgroups = has.subgroups.computeFullSubgroups;
  if (adapter.full_subgroups) {
    const auto sizes = query<VkPhysicalDeviceSubgroupSizeControlProperties>(
        api, adapter.handle, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES);
    adapter.has_narrower_subgroups = int(sizes.minSubgroupSize) < adapter.traits.subgroup_size;
  }
  if (has.dot.shaderIntegerDotProduct) {
    const auto dot = query<VkPhysicalDeviceShaderIntegerDotProductProperties>(
        api, adapter.handle,
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_PROPERTIES);
    // A software device is there to test with, so it takes the path whether or not that gains.
    adapter.traits.integer_dot = dot.integerDotProduct4x8BitPackedSignedAccelerated ||
                                 adapter.type == VK_PHYSICAL_DEVICE_TYPE_CPU;
  }
#ifdef VK_KHR_cooperative_matrix
  if (has.matrices.cooperativeMatrix && has.v12.shaderFloat16 && has.v12.vulkanMemoryModel &&
      has.v12.vulkanMemoryModelDeviceScope && adapter.full_subgroups) {
    adapter.traits.matrix_side = matrix_side(api, adapter.handle, adapter.traits.subgroup_size);
    adapter.traits.cooperative_matrices = adapter.traits.matrix_side > 0;
  }
#endif
  for (const auto& [feature, name] : has.required()) {
    if (!*feature) return name;
  }
  return nullptr;
}

/// A family without graphics is preferred: it does not hold up the desktop.
std::optional<uint32_t> compute_family(const Api& api, VkPhysicalDevice physical) {
  const auto families = enumerate<VkQueueFamilyProperties>([&](uint32_t* count, auto items) {
    api.GetPhysicalDeviceQueueFamilyProperties(physical, count, items);
  });
  std::optional<uint32_t> found;
  for (uint32_t i = 0; i < families.size(); ++i) {
    if (!(families[i].queueFlags & VK_QUEUE_COMPUTE_BIT)) continue;
    if (!(families[i].queueFlags & VK_QUEUE_GRAPHICS_BIT)) return i;
    found = found.value_or(i);
  }
  return found;
}

void read_memory(const Api& api, Adapter& adapter) {
  VkPhysicalDeviceMemoryProperties2 head{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
  api.GetPhysicalDeviceMemoryProperties2(adapter.handle, &head);
  adapter.memory = head.memoryProperties;
  const VkMemoryHeap* heaps = adapter.memory.memoryHeaps;
  adapter.main_heap = std::ranges::max_element(
                          heaps, heaps + adapter.memory.memoryHeapCount, {},
                          [](const VkMemoryHeap& heap) {
                            return heap.flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT ? heap.size : 0;
                          }) -
                      heaps;
}

int preference(VkPhysicalDeviceType type) {
  constexpr std::array kOrder = {
      VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU, VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU,
      VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU, VK_PHYSICAL_DEVICE_TYPE_OTHER};
  return static_cast<int>(std::ranges::find(kOrder, type) - kOrder.begin());
}

}  // namespace

Adapter::Adapter(const Api& api, VkPhysicalDevice physical) : handle(physical) {
  VkPhysicalDeviceProperties2 head{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
  api.GetPhysicalDeviceProperties2(physical, &head);
  const VkPhysicalDeviceLimits& limits = head.properties.limits;
  name = head.properties.deviceName;
  type = head.properties.deviceType;
  if (head.properties.apiVersion < VK_API_VERSION_1_2) {
    obstacle = "its driver is older than Vulkan 1.2";
    return;
  }

  const auto v11 = query<VkPhysicalDeviceVulkan11Properties>(
      api, physical, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES);
  const auto v12 = query<VkPhysicalDeviceVulkan12Properties>(
      api, physical, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES);
  driver = fmt::format("{} {}", v12.driverName, v12.driverInfo);
  traits.subgroup_size = static_cast<int>(v11.subgroupSize);
  traits.shared_bytes = limits.maxComputeSharedMemorySize;
  max_groups = limits.maxComputeWorkGroupCount[0];
  largest_allocation = v11.maxMemoryAllocationSize;
  read_memory(api, *this);

  const auto family = compute_family(api, physical);
  queue_family = family.value_or(0);
  if (const char* missing = read_features(api, *this)) {
    obstacle = fmt::format("it lacks {}", missing);
  } else if (!family) {
    obstacle = "it has no compute queue";
  } else if ((v11.subgroupSupportedOperations & kSubgroupOperations) != kSubgroupOperations ||
             v11.subgroupSize < 4) {
    obstacle = "it lacks subgroups of 4 or more with shuffles and arithmetic";
  } else if (std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]) <
                 kMaxThreads ||
             traits.shared_bytes < kSharedBytes) {
    obstacle = fmt::format("its workgroups hold less than {} threads and {} KB", kMaxThreads,
                           kSharedBytes >> 10);
  }
}

std::vector<Adapter> list_adapters(const Api& api) {
  std::vector<Adapter> adapters;
  for (VkPhysicalDevice physical : enumerate<VkPhysicalDevice>([&](uint32_t* count, auto items) {
         if (api.EnumeratePhysicalDevices(api.instance(), count, items) < 0) *count = 0;
       })) {
    adapters.emplace_back(api, physical);
  }
  std::ranges::stable_sort(adapters, {}, [](const Adapter& adapter) {
    return std::tuple(adapter.obstacle.has_value(), preference(adapter.type),
                      SIZE_MAX - adapter.memory_bytes());
  });
  return adapters;
}

VkDevice create_device(const Api& api, const Adapter& adapter, const Traits& traits) {
  Features wanted;
  for (const auto& [feature, name] : wanted.required()) *feature = VK_TRUE;
  std::vector<const char*> extensions;
  const auto enable = [&](const char* extension, auto& features, VkBool32& feature) {
    extensions.push_back(extension);
    extend(wanted.head, features);
    feature = VK_TRUE;
  };
  if (adapter.is_translated) extensions.push_back(kPortabilitySubset);
  if (adapter.full_subgroups) {
    enable(VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME, wanted.subgroups,
           wanted.subgroups.computeFullSubgroups);
  }
  if (traits.integer_dot) {
    enable(VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME, wanted.dot,
           wanted.dot.shaderIntegerDotProduct);
  }
#ifdef VK_KHR_cooperative_matrix
  if (traits.cooperative_matrices) {
    enable(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME, wanted.matrices,
           wanted.matrices.cooperativeMatrix);
    wanted.v12.shaderFloat16 = wanted.v12.vulkanMemoryModel = VK_TRUE;
    wanted.v12.vulkanMemoryModelDeviceScope = VK_TRUE;  // atomicAdd has that scope
  }
#endif

  const float priority = 1;
  const VkDeviceQueueCreateInfo queue{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                      .queueFamilyIndex = adapter.queue_family,
                                      .queueCount = 1,
                                      .pQueuePriorities = &priority};
  const VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                .pNext = &wanted.head,
                                .queueCreateInfoCount = 1,
                                .pQueueCreateInfos = &queue,
                                .enabledExtensionCount = static_cast<uint32_t>(extensions.size()),
                                .ppEnabledExtensionNames = extensions.data()};
  VkDevice device = VK_NULL_HANDLE;
  check(api.CreateDevice(adapter.handle, &info, nullptr, &device), "opening the device");
  return device;
}

}  // namespace godwit::vulkan
