#include <sys/stat.h>

#include <atomic>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <thread>
#include <vector>

#include "core/cpu_quota.h"
#include "core/file.h"
#include "core/json.h"
#include "core/numeric.h"
#include "core/support.h"
#include "core/thread_pool.h"

namespace godwit {
namespace {

using namespace std::string_view_literals;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

TEST(Error, KeepsControlCharactersOutOfTheLine) {
  EXPECT_EQ(error_of([] { fail("bad {}", "a\nb\x1b[0m é"); }), "bad a\\x0ab\\x1b[0m é");
}

TEST(MappedFile, MapsEveryByte) {
  const ScratchFolder folder;
  const MappedFile file(folder.write("a", "x\0y"sv));
  EXPECT_THAT(file.bytes(), testing::ElementsAre(std::byte{'x'}, std::byte{0}, std::byte{'y'}));
  EXPECT_TRUE(MappedFile(folder.write("empty", "")).bytes().empty());
}

TEST(MappedFile, RefusesWhatIsNotAFile) {
  const ScratchFolder folder;
  ASSERT_EQ(mkfifo((folder.path() / "pipe").c_str(), 0600), 0);
  EXPECT_ERROR(MappedFile(folder.path() / "pipe"), "pipe: not a regular file");
  EXPECT_ERROR(MappedFile(folder.path()), "not a regular file");
  EXPECT_ERROR(MappedFile(folder.path() / "absent"), "absent: No such file");
}

TEST(TextFile, IsReadByteForByteWithoutAMark) {
  const ScratchFolder folder;
  constexpr auto kText = "a\r\n\0\xff b"sv;
  EXPECT_EQ(read_text_file(folder.write("a", kText)), kText);
}

TEST(TextFile, IsTranscodedAfterAByteOrderMark) {
  const ScratchFolder folder;
  for (const auto bytes : {"\xef\xbb\xbfxé€🦤"sv, "\xff\xfex\0\xe9\0\xac\x20\x3e\xd8\xa4\xdd"sv,
                           "\xfe\xff\0x\0\xe9\x20\xac\xd8\x3e\xdd\xa4"sv}) {
    EXPECT_EQ(read_text_file(folder.write("a", bytes)), "xé€🦤");
  }
}

TEST(TextFile, RefusesBrokenUtf16) {
  const ScratchFolder folder;
  EXPECT_ERROR(read_text_file(folder.write("a", "\xff\xfex")), "middle of a character");
  EXPECT_ERROR(read_text_file(folder.write("a", "\xff\xfe\x3e\xd8")), "surrogate at byte 2");
  EXPECT_ERROR(read_text_file(folder.write("a", "\xff\xfe\xa4\xddx\0"sv)), "surrogate at byte 2");
}

TEST(TextFile, DoesNotTakeUtf32ForUtf16) {
  const ScratchFolder folder;
  EXPECT_ERROR(read_text_file(folder.write("little", "\xff\xfe\0\0x\0\0\0"sv)), "little: UTF-32");
  EXPECT_ERROR(read_text_file(folder.write("big", "\0\0\xfe\xff\0\0\0x"sv)), "big: UTF-32");
}

TEST(TextFile, HasALimitThatAlsoHoldsForPipes) {
  const ScratchFolder folder;
  EXPECT_EQ(read_text_file(folder.write("a", "1234"), 4), "1234");
  EXPECT_ERROR(read_text_file(folder.write("a", "12345"), 4), "limit of 4 bytes");
  ASSERT_EQ(mkfifo((folder.path() / "pipe").c_str(), 0600), 0);
  const std::jthread writer([&] { folder.write("pipe", "12345"); });
  EXPECT_ERROR(read_text_file(folder.path() / "pipe", 4), "limit of 4 bytes");
}

TEST(Json, LimitsNestingButNotBracketsInStrings) {
  const auto nested = [](int depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  EXPECT_TRUE(parse_json(nested(kMaxJsonDepth), "a").is_array());
  EXPECT_ERROR(parse_json(nested(kMaxJsonDepth + 1), "a"), "a: JSON nested deeper than 128");
  EXPECT_EQ(parse_json(R"(["\\", "\")" + nested(500) + "\"]", "a").size(), 2);
}

TEST(Json, ErrorsNameTheInputAndThePlace) {
  EXPECT_ERROR(parse_json("{\n\"a\": }", "b.json"), "b.json: invalid JSON: parse error at line 2");
  EXPECT_ERROR(parse_json("1e999", "b.json"), "b.json: invalid JSON");
}

TEST(Json, FilesMayHaveAMarkButMayNotBePlaceholders) {
  const ScratchFolder folder;
  EXPECT_EQ(read_json_file(folder.write("a", "\xef\xbb\xbf{\r\n\"k\": 7\r\n}\r\n"))["k"], 7);
  EXPECT_ERROR(read_json_file(folder.write("a", "")), "a: the file is empty");
  EXPECT_ERROR(read_json_file(folder.write("a", "\r\n<!doctype html>")), "HTML page");
  EXPECT_ERROR(read_json_file(folder.write("a", "version https://git-lfs.")), "Git LFS pointer");
}

/// Checks every pair of neighbours from zero to infinity: each converts back to itself, and what
/// lies between them goes to the nearer one, or to the even one from the middle.
template <class T>
void expect_rounding_to_nearest_even(uint16_t infinity) {
  for (uint16_t bits = 0; bits < infinity; ++bits) {
    const auto low = float(bits_as<T>(bits));
    const auto high = float(bits_as<T>(uint16_t(bits + 1)));
    const float step = std::isinf(high) ? low - float(bits_as<T>(uint16_t(bits - 1))) : high - low;
    const float middle = low + step / 2;
    ASSERT_EQ(T(low).bits, bits);
    ASSERT_EQ(T(-low).bits, bits | 0x8000);
    ASSERT_EQ(T(std::nextafter(middle, 0.0f)).bits, bits);
    ASSERT_EQ(T(middle).bits, bits + bits % 2);
    ASSERT_EQ(T(std::nextafter(middle, kInfinity)).bits, bits + 1);
  }
  EXPECT_EQ(float(T(kInfinity)), kInfinity);
  EXPECT_TRUE(std::isnan(float(T(bits_as<float>(0x7f800001)))));
}

TEST(Half, HasTheValuesOfBinary16) {
  for (uint16_t bits = 0; bits < 0x7c00; ++bits) {
    const int exponent = bits >> 10;
    const int significand = bits % 1024 + (exponent > 0 ? 1024 : 0);
    ASSERT_EQ(float(bits_as<Half>(bits)), std::ldexp(significand, std::max(exponent, 1) - 25));
  }
}

TEST(Half, RoundsToNearestEven) { expect_rounding_to_nearest_even<Half>(0x7c00); }

TEST(BFloat16, RoundsToNearestEven) { expect_rounding_to_nearest_even<BFloat16>(0x7f80); }

TEST(Half, SaturatesButKeepsNaN) {
  EXPECT_EQ(float(saturate_half(1e9f)), 65504);
  EXPECT_EQ(float(saturate_half(-kInfinity)), -65504);
  EXPECT_EQ(float(saturate_half(1.5f)), 1.5f);
  EXPECT_TRUE(std::isnan(float(saturate_half(std::nanf("")))));
}

TEST(Hash, IsTheSplitMix64Sequence) {
  EXPECT_EQ(hash64(0, 0), 0xe220a8397b1dcdaf);
  EXPECT_EQ(hash64(0, 1), 0x6e789e6aa1b965f4);
}

TEST(Rounding, GoesUpOnlyWhenNeeded) {
  EXPECT_EQ(ceil_div(0, 4), 0);
  EXPECT_EQ(ceil_div(8, 4), 2);
  EXPECT_EQ(round_up(int64_t{1} << 40 | 1, 64), int64_t{1} << 40 | 64);
}

TEST(CpuQuota, ReadsBothVersionsOfCgroups) {
  const ScratchFolder cgroup;
  const auto quota_with = [&](const std::string& file, std::string_view text) {
    cgroup.write(file, text);
    return cpu_quota(cgroup.path());
  };
  EXPECT_EQ(cpu_quota(cgroup.path()), std::nullopt);
  EXPECT_EQ(quota_with("cpu.max", "400000 100000\n"), 4);
  EXPECT_EQ(quota_with("cpu.max", "50000 100000\n"), 1);
  EXPECT_EQ(quota_with("cpu.max", "max 100000\n"), std::nullopt);
  cgroup.write("cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(quota_with("cpu/cpu.cfs_quota_us", "250000\n"), 3);
  EXPECT_EQ(quota_with("cpu/cpu.cfs_quota_us", "-1\n"), std::nullopt);
}

TEST(ThreadPool, VisitsEachIndexOnceAndNeverSharesAThreadNumber) {
  for (const int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    ASSERT_EQ(pool.size(), threads);
    std::vector<std::atomic<bool>> busy(threads);
    for (int count = 0; count < 100; ++count) {
      std::vector<int> visits(count);
      pool.for_each(count, [&](int64_t index, int thread) {
        EXPECT_FALSE(busy.at(thread).exchange(true));
        ++visits[index];
        busy[thread] = false;
      });
      ASSERT_EQ(visits, std::vector<int>(count, 1));
    }
  }
}

TEST(ThreadPool, RethrowsAndCarriesOn) {
  ThreadPool pool(3);
  const auto throw_at_seven = [](int64_t index, int) { require(index != 7, "index {}", index); };
  EXPECT_ERROR(pool.for_each(100, throw_at_seven), "index 7");
  std::atomic<int64_t> sum = 0;
  pool.for_each(100, [&](int64_t index, int) { sum += index; });
  EXPECT_EQ(sum, 4950);
}

}  // namespace
}  // namespace godwit
