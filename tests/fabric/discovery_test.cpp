#include <random>

#include "core/units.h"
#include "fabric/discovery/host.h"
#include "fabric/net/wire.h"
#include "fabric/nic.h"
#include "support/testing.h"

namespace weft::fabric {
namespace {

using Names = std::vector<std::string>;

// Under root port `port` of host bridge `bridge`, through a switch.
PciPlace place(int bridge, int port, int slot) {
  return {fmt::format("/sys/devices/pci0000:{0:02x}/0000:{0:02x}:{1:02x}.0/0000:{2:02x}:00.0/"
                      "0000:{2:02x}:{3:02x}.0",
                      bridge, port, bridge + port + 1, slot),
          bridge / 0x80};
}

Offer efa(const std::string& name = "rdmap1", const PciPlace& at = place(0, 0, 1)) {
  return {.provider = "efa",
          .domain = name + "-rdm",
          .api = {1, 20},
          .device_name = name,
          .device_id = "0xefa3",
          .link_bps = 100'000'000'000,
          .place = at,
          .largest_message = UINT64_MAX,
          .key_bytes = 4,
          .has_hmem = true,
          .spares_cuda = true};
}

Offer plain(const std::string& provider, const std::string& domain) {
  return {.provider = provider, .domain = domain, .api = {1, 17}, .largest_message = UINT64_MAX};
}

struct Case {
  std::vector<Nic> nics() const {
    std::vector<Nic> all;
    for (const Adapter& adapter : make_adapters(offers, host, settings)) all.push_back(adapter.nic);
    return all;
  }
  Names names() const {
    Names all;
    for (const Nic& nic : nics()) all.push_back(nic.name);
    return all;
  }
  Nic nic() const { return nics().at(0); }

  std::vector<Offer> offers = {efa()};
  Host host = {.kernel = {6, 1}, .gpu_has_dma_buf = true};
  Settings settings;
};

// The NIC of the case above, after one change.
Nic nic_after(void (*change)(Case&, Offer&)) {
  Case changed;
  change(changed, changed.offers[0]);
  return changed.nic();
}

TEST(NicRules, WithoutAttributesThereAreDefaults) {
  const Nic nic = Case{{plain("tcp;ofi_rxm", "eth0")}}.nic();
  EXPECT_EQ(
      describe(nic),
      "eth0 through tcp;ofi_rxm, 10 Gb/s (assumed), messages to 4.0 GiB, global registration\n"
      "  no GPU memory: tcp moves bytes with the processor\n"
      "  no DMA-BUF: it needs GPU memory\n"
      "  no LL protocols: tcp doesn't promise whole 8-byte writes");
  EXPECT_EQ(nic.pci_path, "");
  EXPECT_EQ(nic.numa_node, -1);
  EXPECT_NE(nic.guid, Case{{plain("tcp", "eth1")}}.nic().guid);
}

TEST(NicRules, AttributesAreTakenFromTheProvider) {
  const Nic nic = nic_after([](Case&, Offer& offer) {
    offer.guid = 77;
    offer.largest_message = 3 << 20;
  });
  EXPECT_EQ(nic.name, "rdmap1");
  EXPECT_EQ(nic.speed_mbps, 100'000);
  EXPECT_EQ(nic.pci_path, place(0, 0, 1).path);
  EXPECT_EQ(nic.guid, 77);
  EXPECT_EQ(nic.key_bytes, 4);
  EXPECT_EQ(nic.largest_message, 16 << 20);
  EXPECT_EQ(nic_after([](Case&, Offer& offer) { offer.device_name = ""; }).name, "rdmap1-rdm");
}

TEST(NicRules, APlatformOverridesItsOwnProviderAlone) {
  Case p5en = {.host = {.product = "p5en.48xlarge"}};
  EXPECT_EQ(p5en.nic().speed_mbps, 200'000);
  EXPECT_EQ(p5en.nic().latency_us, 35);
  p5en.offers = {plain("tcp", "ens1")};
  EXPECT_EQ(p5en.nic().speed_mbps, 10'000);
  const Nic p5 = Case{.host = {.product = "p5.48xlarge"}}.nic();
  EXPECT_EQ(p5.speed_mbps, 100'000);
  EXPECT_EQ(p5.latency_us, 75);
}

TEST(NicRules, EachCapabilityThatIsOffSaysWhy) {
  const Nic whole = nic_after([](Case&, Offer& offer) { offer.provider = "verbs;ofi_rxm"; });
  EXPECT_EQ(describe(whole),
            "rdmap1 through verbs;ofi_rxm, 100 Gb/s, messages to 4.0 GiB, PCI 0000:01:01.0, NUMA "
            "node 0, GPU memory, DMA-BUF, global registration, LL protocols");
  EXPECT_TRUE(Case().nic().dma_buf.on());
  const struct {
    Capability Nic::* capability;
    const char* reason;
    void (*change)(Case&, Offer&);
  } rules[] = {
      {&Nic::global_registration, "endpoint",
       [](Case&, Offer& o) { o.registers_by_endpoint = true; }},
      {&Nic::global_registration, "PER_THREAD",
       [](Case& c, Offer&) { c.settings.domain_per_thread = true; }},
      {&Nic::gpu_memory, "FI_HMEM", [](Case&, Offer& o) { o.has_hmem = false; }},
      {&Nic::gpu_memory, "would call CUDA", [](Case&, Offer& o) { o.spares_cuda = false; }},
      {&Nic::gpu_memory, "processor", [](Case&, Offer& o) { o.provider = "shm"; }},
      {&Nic::gpu_memory, "WEFT_NET_GPU", [](Case& c, Offer&) { c.settings.gpu_memory = false; }},
      {&Nic::dma_buf, "GPU memory", [](Case&, Offer& o) { o.has_hmem = false; }},
      {&Nic::dma_buf, "1.20", [](Case&, Offer& o) { o.api = {1, 19}; }},
      {&Nic::dma_buf, "5.12", [](Case& c, Offer&) { c.host.kernel = {5, 11}; }},
      {&Nic::dma_buf, "the GPU", [](Case& c, Offer&) { c.host.gpu_has_dma_buf = false; }},
      {&Nic::dma_buf, "0xefa0", [](Case&, Offer& o) { o.device_id = "0xefa0"; }},
      {&Nic::dma_buf, "0xefa1", [](Case&, Offer& o) { o.device_id = "0xefa1"; }},
      {&Nic::dma_buf, "0xefa2", [](Case&, Offer& o) { o.device_id = "0xefa2"; }},
      {&Nic::dma_buf, "no id", [](Case&, Offer& o) { o.device_id = ""; }},
      {&Nic::dma_buf, "WEFT_NET_DMA", [](Case& c, Offer&) { c.settings.dma_buf = false; }},
      {&Nic::ll_protocols, "efa doesn't promise", [](Case&, Offer&) {}},
      {&Nic::ll_protocols, "GPU memory", [](Case&, Offer& o) { o = plain("verbs", "mlx5_0"); }},
  };
  for (const auto& [capability, reason, change] : rules) {
    const std::string why_off = (nic_after(change).*capability).why_off;
    EXPECT_NE(why_off.find(reason), std::string::npos) << reason << ": " << why_off;
  }
  EXPECT_TRUE(nic_after([](Case&, Offer& offer) {
                offer.provider = "verbs";
                offer.device_id = "";
              }).dma_buf.on());
}

// Four switches on two sockets, each with two GPUs and four links.
TEST(NicRules, TheLinksBesideAGpuAreItsRails) {
  Case node = {.offers = {}, .host = {.product = "p5en.48xlarge"}};
  for (int i = 0; i < 16; ++i) {
    node.offers.push_back(efa(fmt::format("link{}", i), place(i / 4 * 0x40, 0, i % 4)));
    if (i % 2 == 0) node.host.accelerators.push_back(place(i / 4 * 0x40, 0, 8 + i % 4));
  }
  node.offers[15].has_hmem = false;
  const std::vector<Nic> nics = node.nics();
  ASSERT_EQ(nics.size(), 8);
  for (int i = 0; i < 8; ++i) {
    EXPECT_EQ(nics[i].speed_mbps, 400'000);
    EXPECT_EQ(nics[i].numa_node, i / 4);
    EXPECT_TRUE(node.host.accelerators[i].path.ends_with("/" + nics[i].nearest_device));
    EXPECT_EQ(nics[i].gpu_memory.on(), i != 7);
  }
  EXPECT_EQ(nics[1].rails, (Names{"link1", "link3"}));
  node.settings.rails = 1;
  EXPECT_EQ(node.nics().size(), 16);
}

TEST(NicRules, FartherLinksStayApartUnlessAsked) {
  Case node = {{efa("a", place(0x90, 0, 0)), efa("b", place(0x90, 1, 0))},
               {.accelerators = {place(0, 0, 0), place(0x80, 0, 0)}}};
  EXPECT_EQ(node.names(), (Names{"a", "b"}));
  EXPECT_EQ(node.nic().nearest_device, "0000:81:00.0");  // On its NUMA node.
  node.offers[1].link_bps /= 4;
  node.settings = {.rails = 2, .connections = 8};
  EXPECT_EQ(node.nic().speed_mbps, 50'000);
  EXPECT_EQ(node.nic().connections, 4);
}

TEST(NicRules, OnlyTheActiveGpusCopyKeepsItsWholePath) {
  Case node = {.host = {.gpu_count = 8}, .settings = {.copies = 4}};
  EXPECT_EQ(node.names(), Names{"rdmap1"});  // Not under GPUDirect.
  node.offers[0].has_hmem = false;
  EXPECT_EQ(node.names(), (Names{"rdmap1-0", "rdmap1-1", "rdmap1-2", "rdmap1-3"}));
  const std::string whole = node.offers[0].place.path;
  for (node.host.active_gpu = 0; node.host.active_gpu < 8; ++node.host.active_gpu) {
    for (int copy = 0; copy < 4; ++copy) {
      EXPECT_EQ(node.nics()[copy].pci_path,
                copy == node.host.active_gpu / 2 ? whole : whole.substr(0, whole.rfind('/') + 1));
    }
  }
  EXPECT_NE(node.nics()[0].guid, node.nics()[1].guid);
  node.offers[0].place = {};
  EXPECT_EQ(node.nics()[1].pci_path, "");
}

TEST(NicRules, OneProviderIsChosenAndInterfacesByName) {
  Case node = {{plain("shm", "shm"), plain("tcp", "lo"), plain("tcp", "docker0"),
                plain("tcp", "eth1"), plain("tcp", "eth1"), plain("tcp", "eth10"),
                plain("net", "eth2")}};
  const auto with = [&](const char* filter) {
    node.settings.interfaces = filter;
    return node.names();
  };
  EXPECT_EQ(with(""), (Names{"eth1", "eth10"}));
  EXPECT_EQ(with("lo, eth1"), (Names{"lo", "eth1", "eth10"}));
  EXPECT_EQ(with("=eth1"), Names{"eth1"});
  EXPECT_EQ(with("^eth,docker"), Names{"lo"});
  EXPECT_EQ(with("^=eth1,lo,docker0"), Names{"eth10"});
  EXPECT_EQ(with("^eth10"), Names{"eth1"});  // To exclude one link is not to ask for loopback.
  EXPECT_EQ(with("shm"), Names{"shm"});
  EXPECT_EQ(with("ib"), Names{});
  node.settings.socket_interfaces = "lo";
  EXPECT_EQ(with(""), Names{"lo"});
  node.offers.insert(node.offers.begin(), efa());
  EXPECT_EQ(with(""), Names{"rdmap1"});
  node.offers[0].link_is_down = true;
  EXPECT_EQ(with(""), Names{"lo"});
}

TEST(NicRules, SocketsGetConnectionsAsTheCoresAllow) {
  for (const auto& [cores, connections] : {std::pair{2, 1}, {8, 2}, {192, 4}}) {
    EXPECT_EQ((Case{{plain("tcp", "eth0")}, {.cores = cores}}.nic().connections), connections);
    EXPECT_EQ(Case{.host = {.cores = cores}}.nic().connections, 1);
  }
}

TEST(NicSettings, ABadValueNamesItsVariable) {
  for (const char* value : {"0", "9", "2x", "1.5", "-1", "many"}) {
    setenv("WEFT_NET_CONNECTIONS", value, 1);
    EXPECT_TRUE(test::refuses(Settings::from_environment, {"WEFT_NET_CONNECTIONS", "1 to 8"}));
  }
  unsetenv("WEFT_NET_CONNECTIONS");
  setenv("WEFT_NET_TIMEOUT", "nan", 1);
  EXPECT_TRUE(test::refuses(Settings::from_environment, {"WEFT_NET_TIMEOUT"}));
  unsetenv("WEFT_NET_TIMEOUT");
}

TEST(Sysfs, ThePlatformItsAcceleratorsAndALinksPlaceAreRead) {
  const test::TempFolder folder;
  const Path sys = std::filesystem::canonical(folder.path());
  const auto write = [&](const Path& path, std::string_view line) {
    make_folder((sys / path).parent_path());
    write_file(sys / path, fmt::format("{}\n", line));
  };
  const auto add_device = [&](const char* address, const char* kind, const char* vendor) {
    const Path device = sys / "devices/pci0000:00" / address;
    write(device / "class", kind);
    write(device / "vendor", vendor);
    write(device / "numa_node", "1");
    make_folder(sys / "bus/pci/devices");
    std::filesystem::create_symlink(device, sys / "bus/pci/devices" / address);
    return device.string();
  };
  write("class/dmi/id/product_name", "p5en.48xlarge");
  add_device("0000:00:01.0", "0x030000", "0x1a03");
  const std::string gpu = add_device("0000:00:02.0", "0x030200", "0x10de");
  const std::string card = add_device("0000:00:03.0", "0x020000", "0x1af4");
  const Host host = read_host(sys);
  EXPECT_EQ(host.product, "p5en.48xlarge");
  ASSERT_EQ(host.accelerators.size(), 1);
  EXPECT_EQ(host.accelerators[0].path, gpu);

  write("class/net/eth0/speed", "25000");
  write("class/net/eth0/address", "02:00:00:00:01:ff");
  write("class/net/eth1/speed", "-1");
  write("class/infiniband/rdmap1/node_guid", "0002:c903:0000:00ab");
  make_folder(card + "/virtio2");
  std::filesystem::create_symlink(card + "/virtio2", sys / "class/net/eth0/device");
  Offer offers[] = {plain("tcp", "eth0"), plain("tcp", "eth1"), efa()};
  for (Offer& offer : offers) complete_from_sysfs(offer, offer.has_hmem ? "0000:00:03.0" : "", sys);
  EXPECT_EQ(offers[0].link_bps, 25'000'000'000);
  EXPECT_EQ(offers[0].guid, 0x0200000001ff);
  EXPECT_EQ(offers[0].place.path, card);
  EXPECT_EQ(offers[0].place.numa_node, 1);
  EXPECT_EQ(offers[1].link_bps, 0);
  EXPECT_EQ(offers[1].place.path, "");
  EXPECT_EQ(offers[2].guid, 0x0002c903000000ab);
  EXPECT_EQ(offers[2].place.path, card);
}

TEST(Wire, StripesAreFewAlignedAndWithinTheProvidersLimit) {
  EXPECT_EQ(stripe_of(kMiB, 4, kGiB), 256 * kKiB);
  EXPECT_EQ(stripe_of(kMiB, 1, kGiB), 0);
  EXPECT_EQ(stripe_of(2 * kLeastStripe - 1, 4, kGiB), 0);
  std::mt19937_64 random(3);
  for (int trial = 0; trial < 100'000; ++trial) {
    const size_t piece = size_t{1} << (12 + random() % 19);
    const size_t bytes = random() % (kMostLanes * piece + 1) >> random() % 12;
    const size_t stripe = stripe_of(bytes, 1 + random() % kMostLanes, piece);
    ASSERT_TRUE(stripe == 0 ? bytes <= piece
                            : stripe <= piece && stripe % 128 == 0 && stripe * kMostLanes >= bytes)
        << bytes;
  }
}

}  // namespace
}  // namespace weft::fabric
