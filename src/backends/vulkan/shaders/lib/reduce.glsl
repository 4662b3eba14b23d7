// Reductions over a workgroup, for subgroups of any size. Every thread must call them, and all get
// the same bits, whose order of summation depends on the device alone.

shared float reduced_parts[kThreads];

#define GROUP_REDUCTION(name, subgroup_reduction, combined)   \
  float name(float value) {                                   \
    const float part = subgroup_reduction(value);             \
    barrier();                                                \
    if (subgroupElect()) reduced_parts[gl_SubgroupID] = part; \
    barrier();                                                \
    float a = reduced_parts[0];                               \
    for (uint i = 1; i < gl_NumSubgroups; ++i) {              \
      const float b = reduced_parts[i];                       \
      a = combined;                                           \
    }                                                         \
    return a;                                                 \
  }

GROUP_REDUCTION(group_sum, subgroupAdd, a + b)
GROUP_REDUCTION(group_max, subgroupMax, max(a, b))

// Numbers the threads subgroup by subgroup, which gl_LocalInvocationIndex need not do.
int thread_by_subgroup() { return int(gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID); }

// A team is `lanes` neighbours by thread_by_subgroup(): a power of two, within one subgroup.
#define TEAM_SUM(Type)                                       \
  Type team_sum(Type value, const int lanes) {               \
    [[unroll]] for (int step = 1; step < lanes; step *= 2) { \
      value += subgroupShuffleXor(value, step);              \
    }                                                        \
    return value;                                            \
  }

TEAM_SUM(float)
TEAM_SUM(vec2)

float team_max(float value, const int lanes) {
  [[unroll]] for (int step = 1; step < lanes; step *= 2)
    value = max(value, subgroupShuffleXor(value, step));
  return value;
}
