#include "devices/topology.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>
#include <vector>

namespace tutti {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFirst = "0000:3b:00.0";
constexpr const char* kSecond = "0000:af:00.0";

/// A folder that stands for another machine's root.
class TopologyTest : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = testing::TempDir() + "tutti_root_XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    root_ = name;
  }

  void TearDown() override { fs::remove_all(root_); }

  void write(const std::string& path, const std::string& text) {
    fs::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text << '\n';
  }

  /// With an empty `type`, it has no such file, as under old kernels.
  void add_group(const std::string& group, const std::string& type) {
    write("sys/kernel/iommu_groups/" + group + (type.empty() ? "/reserved_regions" : "/type"), type);
  }

  void add_gpu(const std::string& address, const std::string& group = "") {
    write("sys/bus/pci/devices/" + address + "/vendor", "0x10de");
    if (group.empty()) return;
    fs::create_directory_symlink("../../../../kernel/iommu_groups/" + group,
                                 root_ / "sys/bus/pci/devices" / address / "iommu_group");
  }

  Topology read(const std::vector<std::string>& addresses = {kFirst, kSecond}) {
    return read_topology(root_, addresses);
  }

 private:
  fs::path root_;
};

TEST_F(TopologyTest, WithNoFilesThereIsNoIommu) {
  EXPECT_EQ(read().iommu, Iommu::kOff);
  EXPECT_FALSE(read().is_virtual);
  EXPECT_TRUE(read().may_probe(0, 1));
}

TEST_F(TopologyTest, OnlyTheGpusOwnGroupsCount) {
  add_group("1", "DMA");
  add_group("2", "identity");
  add_gpu(kFirst, "2");
  add_gpu(kSecond);
  EXPECT_EQ(read().iommu, Iommu::kPassthrough);
  EXPECT_EQ(read({kSecond}).iommu, Iommu::kOff);
  EXPECT_EQ(read({"0000:3B:00.0"}).iommu, Iommu::kPassthrough);
  EXPECT_TRUE(read().may_probe(0, 1));
}

TEST_F(TopologyTest, TheStrictestGroupDecides) {
  add_group("1", "identity");
  add_gpu(kFirst, "2");
  add_gpu(kSecond, "1");
  for (const char* type : {"", "DMA", "DMA-FQ", "unmanaged"}) {
    add_group("2", type);
    EXPECT_EQ(read().iommu, Iommu::kTranslating) << type;
    EXPECT_FALSE(read().may_probe(0, 1));
  }
}

TEST_F(TopologyTest, AGpuThatIsNotFoundCouldBeInAnyGroup) {
  add_group("1", "identity");
  add_group("2", "DMA");
  add_gpu(kFirst, "1");
  EXPECT_EQ(read({kFirst, kSecond}).iommu, Iommu::kTranslating);
  EXPECT_EQ(read({kFirst, ""}).iommu, Iommu::kTranslating);
  EXPECT_EQ(read({}).iommu, Iommu::kTranslating);
}

TEST_F(TopologyTest, UnderAHypervisorAProbeIsSafe) {
  add_group("1", "DMA");
  write("proc/cpuinfo", "model name\t: a hypervisor \nflags\t\t: fpu not_hypervisor sse");
  EXPECT_FALSE(read().may_probe(0, 1));
  write("proc/cpuinfo", "processor\t: 0\nflags\t\t: fpu sse hypervisor");
  EXPECT_TRUE(read().is_virtual);
  EXPECT_TRUE(read().may_probe(0, 1));
}

TEST(Topology, NvlinkGoesAroundTheIommu) {
  const Topology topology{.iommu = Iommu::kTranslating, .nvlinks = {{0, 1}, {1, 0}}};
  EXPECT_TRUE(topology.may_probe(1, 0));
  EXPECT_FALSE(topology.may_probe(0, 2));
}

}  // namespace
}  // namespace tutti
