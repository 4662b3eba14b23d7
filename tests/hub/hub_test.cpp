// Names and the choice of files. Downloads are tested in tests/system/test_hub.py.

#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <random>

#include "core/error.h"
#include "hub/names.h"
#include "hub/selection.h"

namespace godwit::hub {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

Selection choose(const std::vector<std::string>& paths, const std::string& variant) {
  const auto has = [&](const std::string& path) { return std::ranges::count(paths, path) > 0; };
  return select_files({.repository = "owner/name", .variant = variant},
                      {.paths = paths, .has = has});
}

template <size_t N>
std::string random_text(std::mt19937& random, const std::array<const char*, N>& pieces) {
  std::string text;
  for (size_t count = random() % 8; count > 0; --count) text += pieces[random() % N];
  return text;
}

TEST(HubName, SplitsAtTheColon) {
  const ModelName name = parse_model_name("Qwen/Qwen3.5-0.8B_x:UD-Q4_K_XL").value();
  EXPECT_EQ(name.repository, "Qwen/Qwen3.5-0.8B_x");
  EXPECT_EQ(name.variant, "UD-Q4_K_XL");
  EXPECT_EQ(parse_model_name("a/b").value().variant, "");
}

TEST(HubName, IsNotAPath) {
  for (const char* text : {"", "/", "a", "a/", "/a", "./a", "../a", "~/a", "a/b/c", "a b/c",
                           "a/b.gguf", "a--b/c", "a/b:", "a/b:../c.gguf"}) {
    EXPECT_FALSE(parse_model_name(text)) << text;
  }
}

TEST(HubName, SafePathsStayInsideTheirFolder) {
  std::mt19937 random(1);
  int accepted = 0;
  for (int i = 0; i < 5000; ++i) {
    const std::string path = random_text(random, std::array{"a", ".", "..", "/", "/", " "});
    if (!is_safe_path(path)) continue;
    ++accepted;
    EXPECT_EQ((std::filesystem::path("/folder") / path).lexically_normal(), "/folder/" + path);
  }
  EXPECT_GT(accepted, 500);
}

TEST(HubSelection, FindsTheQuantWhereverItIsSpelled) {
  for (const char* path : {"m-Q4_K_M.gguf", "m.q4_k_m.GGUF", "m_Q4_K_M.gguf", "Q4_K_M.gguf",
                           "Q4_K_M/m.gguf", "m-Q4_K_M-imat.gguf", "m-f16-Q4_K_M.gguf"}) {
    EXPECT_THAT(choose({"m-Q4_K_S.gguf", path}, "Q4_K_M").files, ElementsAre(path));
  }
}

TEST(HubSelection, TakesTheOnlyModelButDoesNotGuessAmongOthers) {
  EXPECT_EQ(choose({"model.gguf", "mmproj-Q8_0.gguf"}, "").gguf, "model.gguf");
  EXPECT_THAT([] { choose({"m-IQ2_S.gguf", "m-IQ3_S.gguf"}, ""); },
              ThrowsMessage<Error>(HasSubstr("one of IQ2_S, IQ3_S")));
}

TEST(HubSelection, ChoosesExistingFilesOrThrowsForAnyListing) {
  constexpr std::array kPieces = {"m",
                                  "-",
                                  ".",
                                  "/",
                                  "_",
                                  "Q4_0",
                                  "UD-",
                                  "f",
                                  "16",
                                  "-00001-of-00001",
                                  "-00001-of-99999",
                                  "-00000-of-00000"};
  std::mt19937 random(2);
  int chosen = 0;
  for (int i = 0; i < 2000; ++i) {
    const std::vector paths = {random_text(random, kPieces) + ".gguf",
                               random_text(random, kPieces) + ".gguf"};
    try {
      EXPECT_THAT(choose(paths, i % 2 == 0 ? "" : "q4_0").files, testing::IsSubsetOf(paths));
      ++chosen;
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), testing::StartsWith("owner/name: "));
    }
  }
  EXPECT_GT(chosen, 100);
}

}  // namespace
}  // namespace godwit::hub
