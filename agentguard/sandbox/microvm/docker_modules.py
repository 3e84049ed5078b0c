"""The kernel modules that a Docker engine needs. An image keeps them apart, and only a task that has one gets them."""

DIRECTORY = "docker-modules"
LACKING = "docker-lacking"  # a file with the names of the needed modules that the kernel does not have

NEEDED = (
    *("overlay", "bridge", "br_netfilter", "veth", "nf_conntrack", "nf_nat"),
    *("xt_addrtype", "xt_conntrack", "xt_nat", "xt_tcpudp"),
)
# Which of these it needs depends on the kernel's release, the engine's, and whether iptables uses nftables.
WANTED = (
    *("nf_tables", "nft_compat", "nft_chain_nat", "nft_counter", "nf_conntrack_netlink", "xfrm_user"),
    *("ip_tables", "iptable_filter", "iptable_nat", "iptable_raw", "xt_MASQUERADE", "ipt_MASQUERADE", "xt_set"),
    "ip_set_hash_net",
)
