#include "topology/xml.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "gtest/gtest.h"
#include "topology/nics.h"

namespace rccl::topology {
namespace {

constexpr BusId kSwitch{0xffff, 0xff, 1, 0};
constexpr BusId kAmd{0, 0x1b, 0, 0};
constexpr BusId kOtherAmd{0, 0x1c, 0, 0};
constexpr BusId kCard{0, 0x2a, 0, 1};
constexpr BusId kNvidia{0, 0xca, 0, 0};

constexpr char kClean[] = R"(<system version="2">
<cpu numaid="0" affinity="00000001,0000000c" arch="x86_64" vendor="Acme" familyid="25" modelid="1">
  <pci busid="ffff:ff:01.0" class="0x060400" link_speed="16.0 GT/s PCIe" link_width="8">
    <pci busid="0000:1b:00.0" class="0x038000" vendor="0x1002" device="0x740c">
      <gpu dev="1" sm="104" gcn="gfx90a" gdr="1">
        <xgmi target="0000:1c:00.0" count="4" tclass="0x038000"/>
      </gpu>
    </pci>
    <pci busid="0000:1c:00.0"><gpu gcn="gfx90a" gdr="0"/></pci>
    <pci busid="0000:2a:00.1" class="0x020700">
      <nic><net name="ib0" speed="200000" port="1" latency="1.5" guid="0xab" gdr="1"/></nic>
    </pci>
  </pci>
</cpu>
<cpu numaid="1">
  <pci busid="0000:ca:00.0">
    <pcilink target="ffff:ff:01.0"/>
    <gpu sm="90">
      <nvlink target="fffffff:ff:ff.0" count="10" tclass="0x068000"/>
      <nvlink target="0000:05:00.0" count="8" tclass="0x068000"/>
      <c2c count="10" bw="44000"/>
    </gpu>
  </pci>
  <nic><net name="eth0" port="0"/></nic>
</cpu>
</system>
)";

Machine Parse(std::string_view text) {
  absl::StatusOr<Machine> machine = ParseXml(text, "a.xml");
  EXPECT_EQ(machine.status(), absl::OkStatus());
  return std::move(machine).value_or(Machine());
}

std::string FaultOf(const absl::StatusOr<Machine>& machine) {
  EXPECT_EQ(machine.status().code(), absl::StatusCode::kInvalidArgument);
  return std::string(machine.status().message());
}

std::string Changed(std::string_view from, std::string_view to) {
  std::string text = absl::StrReplaceAll(kClean, {{from, to}});
  EXPECT_NE(text, kClean) << from;
  return text;
}

std::string Utf16(std::u16string_view start, std::string_view ascii, bool big) {
  std::string text;
  for (const char16_t unit : std::u16string(start) + std::u16string(ascii.begin(), ascii.end())) {
    text += static_cast<char>(big ? unit >> 8 : unit);
    text += static_cast<char>(big ? unit : unit >> 8);
  }
  return text;
}

std::string WithDevices(size_t count) {
  std::string text = "<system><cpu numaid='0'>\n";
  for (size_t i = 0; i < count; ++i) absl::StrAppendFormat(&text, "<pci busid='%x:0:0.0'/>\n", i);
  return text + "</cpu></system>";
}

std::string ScratchPath(std::string_view name) { return absl::StrCat(testing::TempDir(), name); }

TEST(BusIdTest, EverySpellingIsOneAddress) {
  for (const char* text : {"0000:1b:00.0", "00000000:1B:00.0", "1b:00.0", "0:1b:0.0", " 1B:00 "}) {
    EXPECT_EQ(BusId::Parse(text).value_or(BusId()).ToString(), "0000:1b:00.0") << text;
  }
  EXPECT_EQ(BusId::Parse("10000:1:2.3").value_or(BusId()).ToString(), "10000:01:02.3");
  for (const char* text : {"", "1b", "1b:", ":0.0", "0:100:0.0", "0:0:0:0.0", "1b:0.", "1g:0.0",
                           "1b:0.10", "-1:0.0", "100000000:0:0.0"}) {
    EXPECT_EQ(BusId::Parse(text), std::nullopt) << text;
  }
}

TEST(CpuSetTest, ReadsMasksAndWritesLists) {
  const CpuSet cpus = {0, 1, 2, 5, 35, 36};
  for (const char* text : {"00000018,00000027", "0,18, 27", "0x1800000027"}) {
    EXPECT_EQ(ParseCpuMask(text), cpus) << text;
  }
  EXPECT_EQ(CpuMask(cpus), "00000018,00000027");
  EXPECT_EQ(CpuList(cpus), "0-2,5,35-36");
  EXPECT_EQ(ParseCpuMask(CpuMask({kMaxCpus - 1})), CpuSet({kMaxCpus - 1}));
  for (const std::string& text : {CpuMask({kMaxCpus}), {"0-15"}, {"1,"}, {"1,100000000"}}) {
    EXPECT_EQ(ParseCpuMask(text), std::nullopt) << text;
  }
}

TEST(XmlTest, ReadsEveryElement) {
  Machine expected;
  expected.numa_nodes[0] = {{2, 3, 32}, std::nullopt, "x86_64", "Acme", 25, 1};
  expected.numa_nodes[1] = {};
  expected.pci = {
      {kSwitch, {.numa_node = 0, .class_code = 0x060400, .link_gt_s = 16, .link_width = 8}},
      {kAmd, {kSwitch, 0, 0x038000, 0x1002, 0x740c}},
      {kOtherAmd, {kSwitch, 0}},
      {kCard, {kSwitch, 0, 0x020700}},
      {kNvidia, {.numa_node = 1, .side_links = {kSwitch}}}};
  expected.gpus = {
      {kAmd, {1, "", "gfx90a", 104, true, true, {{kOtherAmd, 4}}}},
      {kOtherAmd, {.architecture = "gfx90a", .amd = true, .gdr = false, .links = {{kAmd, 4}}}},
      {kNvidia,
       {.architecture = "sm_90", .switch_links = 18, .cpu_links = 10, .cpu_link_mb_s = 44000}}};
  expected.nics = {{.name = "eth0", .place = {.numa_node = 1}, .rail = 0},
                   {"ib0", {kCard, 0}, NicKind::kInfiniBand, 1, 200000, 1.5, 0xab, true, 1}};
  EXPECT_TRUE(Parse(kClean) == expected) << ToXml(Parse(kClean));
  EXPECT_TRUE(Parse(ToXml(expected)) == expected) << ToXml(expected);
}

TEST(XmlTest, WritesTheVersionThatTheGpusVendorReads) {
  EXPECT_TRUE(ToXml(Parse(kClean)).starts_with("<system version=\"2\">"));
  EXPECT_TRUE(ToXml(Parse(WithDevices(1))).starts_with("<system version=\"1\">"));
}

TEST(XmlTest, AFileAsPeopleSaveItReadsAsACleanOne) {
  const std::string texts[] = {
      absl::StrCat("\xef\xbb\xbf", kClean),
      absl::StrCat("<?xml version=\"1.0\"?>\n<!DOCTYPE system>\n<!-- <cpu> -->", kClean, "\n\n"),
      Utf16(u"\ufeff", kClean, false),
      Utf16(u"\ufeff", kClean, true),
      Changed("\n", "\r\n"),
      Changed("\n", "\r"),
      Changed("\n", " <!-- note -->\n"),
      Changed("\"", "'"),
      Changed("=\"", " = \" "),
      Changed("0000:1b:00.0", "00000000:1B:00.0"),
      Changed("\"0000:", "\""),
      Changed("0x740c", "740C"),
      Changed("gfx90a", "910"),
      Changed("gfx90a", "gfx90a:sramecc+:xnack-"),
      Changed("16.0 GT/s PCIe", "16GT/s"),
      Changed(" version=\"2\"", ""),
      Changed("</pci>", "<fan speed=\"high\"><pci busid=\"?\"/></fan></pci>"),
      Changed("<gpu ", "<gpu rank=\"3\" colour=\"red\" "),
      Changed("\"0x020700\"", "\"0x020700\" link_speed=\"Unknown\" link_width=\"255\" vendor=\"\""),
      Changed("\"eth0\"", "\"eth0\" speed=\"-1\""),
      Changed("<xgmi ", "<xgmi target=\"1b:0.0\"/><xgmi target=\"77:0.0\"/><xgmi/><xgmi "),
      absl::StrReplaceAll(kClean, {{"<cpu ", "<cpu host_hash=\"0x1\" "},
                                   {"</system>", "<cpu host_hash='0x2' numaid='0'/></system>"}})};
  for (const std::string& text : texts) EXPECT_TRUE(Parse(text) == Parse(kClean)) << text;
}

TEST(XmlTest, ABrokenFileGivesItsNameLineAndCause) {
  const std::pair<std::string, std::string_view> cases[] = {
      {"", "a.xml:1: not valid XML: No document element found"},
      {Changed("</gpu>", "</gpus>"), "a.xml:7: not valid XML: Start-end tags mismatch"},
      {"\n<topology/>", "a.xml:2: <topology> is not <system>"},
      {"<system/>", "a.xml:1: <system> has no <cpu>"},
      {absl::StrCat(kClean, kClean), "a.xml:27: <system> follows the end of the document"},
      {Changed("version=\"2", "version=\"3"), "a.xml:1: <system> has version=\"3\", which is not"},
      {Changed("numaid=\"1\"", ""), "a.xml:15: <cpu> needs numaid"},
      {Changed("numaid=\"1", "numaid=\"one"), "a.xml:15: <cpu> has numaid=\"one\", which is not"},
      {Changed("numaid=\"1", "numaid=\"0"), "a.xml:15: <cpu> repeats NUMA node 0"},
      {Changed("00000001,0000000c", "0-3"), "a.xml:2: <cpu> has affinity=\"0-3\", which is not a"},
      {Changed("busid=\"0000:ca:00.0\"", ""), "a.xml:16: <pci> needs busid: a bus id such as"},
      {Changed("0000:ca", "\x1b[2J"), "a.xml:16: <pci> has busid=\"\\x1b[2J:00.0\", which is not"},
      {Changed("0000:ca", "1B"), "a.xml:16: <pci> repeats bus id 0000:1b:00.0"},
      {Changed("0x740c", "0xyz"), "a.xml:4: <pci> has device=\"0xyz\", which is not a hex"},
      {Changed("count=\"4", "count=\"-4"), "a.xml:6: <xgmi> has count=\"-4\", which is not"},
      {Changed("200000", "200G"), "a.xml:11: <net> has speed=\"200G\", which is not a whole"},
      {Changed("1.5", "nan"), "a.xml:11: <net> has latency=\"nan\", which is not"},
      {Changed("gdr=\"0", "gdr=\"maybe"), "a.xml:9: <gpu> has gdr=\"maybe\", which is not 0 or 1"},
      {Changed("dev=\"1\"", "dev=\"1\" dev=\"2\""), "a.xml:5: <gpu> has dev twice"},
      {Changed("eth0", std::string(256, 'e')), "a.xml:24: <net> has name=\"eeee"},
      {Changed("</system>", "<pci/></system>"),
       "a.xml:26: <pci> belongs in <cpu>, not in <system>"},
      {Changed("<pcilink", "<PCILINK"), "a.xml:17: <PCILINK> must be in lower case"}};
  for (const auto& [text, fault] : cases) {
    EXPECT_EQ(FaultOf(ParseXml(text, "a.xml")).substr(0, fault.size()), fault);
  }
}

TEST(XmlTest, TheLineIsRightWhateverTheEncoding) {
  const std::string broken = Changed("numaid=\"1\"", "");
  const std::u16string start = u"\ufeff<!--" + std::u16string(60, u'€') + u"é😀-->";
  const std::string texts[] = {
      absl::StrReplaceAll(broken, {{"\n", "\r\n"}}),
      absl::StrReplaceAll(broken, {{"\n", "\r"}}),
      "\xef\xbb\xbf<!--€€€€€€€€€€€€€€€€€€€€-->" + broken,
      Utf16(start, broken, false),
      Utf16(start, broken, true),
      "<?xml version='1.0' encoding='ISO-8859-1'?><!--" + std::string(60, '\xe9') + "-->" + broken};
  for (const std::string& text : texts) {
    EXPECT_EQ(FaultOf(ParseXml(text, "a.xml")).substr(0, 15), "a.xml:15: <cpu>");
  }
}

TEST(XmlTest, TakesFilesUpToTheLimitsAndNoMore) {
  EXPECT_EQ(Parse(WithDevices(kMaxXmlDevices)).pci.size(), kMaxXmlDevices);
  EXPECT_EQ(FaultOf(ParseXml(WithDevices(kMaxXmlDevices + 1), "a.xml")),
            "a.xml:2050: <pci> is one too many; the limit is 2048");

  std::string padded = kClean;
  padded.resize(kMaxXmlBytes, ' ');
  EXPECT_TRUE(Parse(padded) == Parse(kClean));
  EXPECT_EQ(FaultOf(ParseXml(padded + " ", "a.xml")),
            "a.xml: the file is too large; the limit is 4 MiB");

  const auto nested = [](int levels) {
    std::string text = "<system><cpu numaid='0'>";
    for (int i = 2; i < levels; ++i) absl::StrAppendFormat(&text, "<pci busid='%x:0:0'>", i);
    for (int i = 2; i < levels; ++i) text += "</pci>";
    return text + "</cpu></system>";
  };
  EXPECT_EQ(Parse(nested(kMaxXmlDepth)).pci.size(), kMaxXmlDepth - 2);
  for (const int levels : {kMaxXmlDepth + 1, 100'000}) {
    EXPECT_EQ(FaultOf(ParseXml(nested(levels), "a.xml")),
              "a.xml:1: <pci> is nested too deeply; the limit is 32 levels");
  }
}

TEST(XmlTest, ADamagedFileIsRefusedOrFitForUse) {
  std::mt19937 random(1);
  int accepted = 0;
  for (int round = 0; round < 2000; ++round) {
    std::string text = kClean;
    constexpr std::string_view kLetters = "019af<>/\" :.,-";
    text.replace(random() % text.size(), random() % 3, random() % 3,
                 kLetters[random() % kLetters.size()]);
    const absl::StatusOr<Machine> machine = ParseXml(text, "a.xml");
    if (!machine.ok()) {
      ASSERT_TRUE(FaultOf(machine).starts_with("a.xml:")) << text;
      continue;
    }
    ++accepted;
    ASSERT_EQ(ToXml(Parse(ToXml(*machine))), ToXml(*machine)) << text;
    for (const Machine& used : {WithAssumedDevices(*machine), Overlay(*machine, Parse(kClean))}) {
      const std::vector<FusedNic> nics = FuseNics(used, {}).value();
      for (const NicShare& share : ShareNics(used, nics, PlacesOfRanks(used))) {
        ASSERT_FALSE(share.nics.empty()) << text;
      }
    }
  }
  EXPECT_GT(accepted, 200);
}

TEST(XmlFileTest, WhatIsNoFileIsRefusedWithoutWaiting) {
  EXPECT_EQ(FaultOf(ReadXmlFile("/no/such.xml")), "/no/such.xml: No such file or directory");
  EXPECT_EQ(FaultOf(ReadXmlFile("/")), "/: Is a directory");
  EXPECT_EQ(FaultOf(ReadXmlFile("/dev/zero")),
            "/dev/zero: the file is too large; the limit is 4 MiB");
  const std::string pipe = ScratchPath("pipe");
  ASSERT_EQ(mkfifo(pipe.c_str(), 0600), 0);
  EXPECT_EQ(FaultOf(ReadXmlFile(pipe)), pipe + ":1: not valid XML: No document element found");
  EXPECT_FALSE(WriteXmlFile(Parse(kClean), pipe).ok());
}

TEST(XmlFileTest, ReplacesAFileButWritesThroughALink) {
  const std::string path = ScratchPath("dump.xml");
  const std::string link = ScratchPath("link.xml");
  ASSERT_EQ(WriteXmlFile(Parse(WithDevices(90)), path), absl::OkStatus());
  ASSERT_EQ(WriteXmlFile(Parse(kClean), path), absl::OkStatus());
  EXPECT_TRUE(ReadXmlFile(path).value() == Parse(kClean));
  ASSERT_EQ(symlink(path.c_str(), link.c_str()), 0);
  ASSERT_EQ(WriteXmlFile(Parse(WithDevices(1)), link), absl::OkStatus());
  EXPECT_TRUE(ReadXmlFile(path).value() == Parse(WithDevices(1)));
  EXPECT_EQ(WriteXmlFile(Parse(kClean), "/no/such.xml").message(),
            "/no/such.xml: No such file or directory");
}

}  // namespace
}  // namespace rccl::topology
