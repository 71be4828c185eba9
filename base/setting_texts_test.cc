#include "base/setting_texts.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>

#include "base/log.h"
#include "base/settings.h"
#include "base/status_matchers.h"
#include "base/stray_settings.h"
#include "gmock/gmock.h"

namespace rccl {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Values = std::map<std::string, std::string>;

SettingTexts Read(std::string_view text) {
  SettingTexts texts;
  texts.AddFile(text, "f");
  return texts;
}

Values ValuesOf(const SettingTexts& texts) {
  Values values;
  for (const auto& [name, text] : texts.by_name) values[name] = text.value;
  return values;
}

TEST(ConfFile, ReadsTheSameHoweverItWasTypedOrSaved) {
  for (const char* text : {
           "NCCL_DEBUG=INFO\nNCCL_IB_HCA==a,b\n",
           "NCCL_DEBUG=INFO\r\nNCCL_IB_HCA==a,b",
           "NCCL_DEBUG=INFO\rNCCL_IB_HCA==a,b\r",
           "\xEF\xBB\xBFNCCL_DEBUG=INFO\n\xEF\xBB\xBFNCCL_IB_HCA==a,b",
           "# a=b\n\n  nccl_debug\t= INFO # why\n\texport  NCCL_IB_HCA='=a,b'\t#\n",
           "NCCL_DEBUG\xC2\xA0=\xC2\xA0\"INFO\"\nNCCL_IB_HCA = =a,b\nNCCL_DEBUG=INFO",
       }) {
    const SettingTexts texts = Read(text);
    EXPECT_EQ(ValuesOf(texts), (Values{{"NCCL_DEBUG", "INFO"}, {"NCCL_IB_HCA", "=a,b"}})) << text;
    EXPECT_THAT(texts.complaints, IsEmpty()) << text;
  }
}

TEST(ConfFile, KeepsWhatBelongsToAValue) {
  EXPECT_EQ(ValuesOf(Read("a=x#y\nb=\"x # y\" # z\nc= # z\nd=#x\ne=\"x\n")),
            (Values{{"a", "x#y"}, {"b", "x # y"}, {"c", ""}, {"d", "#x"}, {"e", "\"x"}}));
}

TEST(ConfFile, SkipsWhatItCannotUseAndSaysWhere) {
  const SettingTexts texts = Read("RCCL_JOB_TOKEN sesame\nA=1\r\nA=2\n=3");
  EXPECT_EQ(ValuesOf(texts), (Values{{"A", "1"}}));
  EXPECT_THAT(texts.complaints, ElementsAre("f:1 is ignored: it is not NAME=VALUE",
                                            "f:3 is ignored: f:2 has set A already",
                                            "f:4 is ignored: it is not NAME=VALUE"));
  EXPECT_THAT(Read(std::string("\xFF\xFE"
                               "A\0=\0",
                               6))
                  .complaints,
              ElementsAre(HasSubstr("not UTF-8")));
  EXPECT_THAT(Read(std::string(kMaxConfFileBytes + 1, '\n')).complaints,
              ElementsAre(HasSubstr("1 MiB")));
}

TEST(ConfFile, ABadValueNamesItsLine) {
  EXPECT_THAT(
      ParseSettings(Read("NCCL_DEBUG=WARN\nRCCL_ON_ERROR=halt\nRCCL_EXIT_AFTER=3")),
      IsError(absl::StatusCode::kInvalidArgument, "f:2: RCCL_ON_ERROR=\"halt\" is not valid"));
}

class GatherTest : public testing::Test {
 protected:
  GatherTest() { std::filesystem::create_directory(folder_); }
  ~GatherTest() override {
    std::filesystem::remove_all(folder_);
    for (const char* name : {"NCCL_CONF_FILE", "NCCL_A", "NCCL_B", "FI_X"}) unsetenv(name);
  }

  void Write(const char* name, const char* text) { std::ofstream(folder_ + "/" + name) << text; }
  SettingTexts Gather(bool prefers_rccl = false) {
    return GatherSettingTexts({folder_, folder_, prefers_rccl});
  }

  const std::string folder_ = testing::TempDir() + "conf";
};

TEST_F(GatherTest, TheEnvironmentBeatsTheUserWhoBeatsTheSystem) {
  Write("nccl.conf", "NCCL_A=system\nNCCL_B=system\nNCCL_C=system\nNCCL_D=system");
  Write(".rccl.conf", "NCCL_A=user\nNCCL_B=user\nNCCL_C=user");
  setenv("NCCL_A", "environment", 1);
  setenv("NCCL_B", "", 1);
  EXPECT_EQ(
      ValuesOf(Gather()),
      (Values{
          {"NCCL_A", "environment"}, {"NCCL_B", ""}, {"NCCL_C", "user"}, {"NCCL_D", "system"}}));
  EXPECT_THAT(Gather().complaints, IsEmpty());
}

TEST_F(GatherTest, TheVendorDecidesBetweenTwoNames) {
  Write("nccl.conf", "NCCL_A=n");
  Write("rccl.conf", "NCCL_B=r");
  EXPECT_EQ(ValuesOf(Gather(false)), (Values{{"NCCL_A", "n"}}));
  EXPECT_EQ(ValuesOf(Gather(true)), (Values{{"NCCL_B", "r"}}));
}

TEST_F(GatherTest, ANamedFileReplacesTheUsers) {
  Write("nccl.conf", "NCCL_A=system");
  Write(".nccl.conf", "NCCL_B=user");
  Write("other", "NCCL_C=named");
  setenv("NCCL_CONF_FILE", "~/other", 1);
  EXPECT_EQ(ValuesOf(Gather()),
            (Values{{"NCCL_A", "system"}, {"NCCL_C", "named"}, {"NCCL_CONF_FILE", "~/other"}}));
  setenv("NCCL_CONF_FILE", "None", 1);
  EXPECT_EQ(ValuesOf(Gather()), (Values{{"NCCL_CONF_FILE", "None"}}));
  for (const auto& [path, why] :
       Values{{"~/absent", "No such file"}, {"~/", "directory"}, {"/dev/zero", "1 MiB"}}) {
    setenv("NCCL_CONF_FILE", path.c_str(), 1);
    EXPECT_THAT(Gather().complaints, ElementsAre(HasSubstr(why)));
    EXPECT_EQ(ValuesOf(Gather())["NCCL_A"], "system");
  }
}

TEST_F(GatherTest, PluginsFindTheFilesValuesInTheEnvironment) {
  Write("other", "FI_X=file\nNCCL_A=file");
  setenv("NCCL_CONF_FILE", (folder_ + "/other").c_str(), 1);
  setenv("NCCL_A", "environment", 1);
  ExportSettingFiles();
  EXPECT_STREQ(getenv("FI_X"), "file");
  EXPECT_STREQ(getenv("NCCL_A"), "environment");
}

TEST(StraySettings, AreLoggedOnceAndAsLoudlyAsTheyDeserve) {
  const SettingTexts texts = Read(
      "RCCL_PEER_TIMEOTU=1\nRCCL_DEBUG=INFO\nRCCL_MSCCL_ENABLE=0\nNCCL_PROTO=LL\nNCCL_NVLS_ENABLE="
      "0\n"
      "NCCL_DEBUG=WARN\nFI_X=1");
  const auto logged = [&](LogLevel level) {
    ConfigureLog(level, "");
    testing::internal::CaptureStdout();
    testing::internal::CaptureStderr();
    LogIgnoredSettings(texts);
    ConfigureLog(LogLevel::kError, "");
    return testing::internal::GetCapturedStdout() + testing::internal::GetCapturedStderr();
  };
  const std::string by_default = logged(LogLevel::kError);
  EXPECT_THAT(by_default, HasSubstr("RCCL_PEER_TIMEOTU is not a setting, and is ignored; the "
                                    "nearest is RCCL_PEER_TIMEOUT\n"));
  EXPECT_THAT(by_default, HasSubstr("the nearest is NCCL_DEBUG\n"));
  EXPECT_EQ(std::ranges::count(by_default, '\n'), 2);
  EXPECT_THAT(logged(LogLevel::kWarn), HasSubstr("RCCL_MSCCL_ENABLE is not"));
  EXPECT_THAT(logged(LogLevel::kInfo),
              testing::EndsWith("no meaning here: NCCL_NVLS_ENABLE, NCCL_PROTO\n"));
  EXPECT_EQ(logged(LogLevel::kInfo), "");
}

}  // namespace
}  // namespace rccl
