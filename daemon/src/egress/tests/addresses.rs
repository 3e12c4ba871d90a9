//! Nothing here opens a socket.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use super::rig::strings;
use crate::egress::address::Class::{Forbidden, Private, Public, Sensitive};
use crate::egress::address::classify;
use crate::egress::name::Host;
use crate::egress::policy::Judge;
use crate::egress::policy::index::Sets;
use crate::egress::private::PrivateAccess;
use crate::egress::{Layer, Layers, Settings};

#[test]
fn each_ipv4_range_ends_where_it_should_however_it_is_wrapped() {
    for (range, class, before, after) in [
        ("0.0.0.0/8", Forbidden, Forbidden, Public),
        ("10.0.0.0/8", Private, Public, Public),
        ("100.64.0.0/10", Private, Public, Public),
        ("100.100.100.200/32", Sensitive, Private, Private),
        ("127.0.0.0/8", Private, Public, Public),
        ("168.63.129.16/32", Sensitive, Public, Public),
        ("169.254.0.0/16", Sensitive, Public, Public),
        ("172.16.0.0/12", Private, Public, Public),
        ("192.0.0.0/24", Private, Public, Public),
        ("192.0.0.192/32", Sensitive, Private, Private),
        ("192.0.2.0/24", Private, Public, Public),
        ("192.88.99.0/24", Private, Public, Public),
        ("192.168.0.0/16", Private, Public, Public),
        ("198.18.0.0/15", Forbidden, Public, Public),
        ("198.51.100.0/24", Private, Public, Public),
        ("203.0.113.0/24", Private, Public, Public),
        ("224.0.0.0/4", Forbidden, Public, Private),
        ("255.255.255.255/32", Forbidden, Private, Forbidden),
    ] {
        let range: ipnet::Ipv4Net = range.parse().unwrap();
        let (first, last) = (range.network().to_bits(), range.broadcast().to_bits());
        let edges = [first.wrapping_sub(1), first, last, last.wrapping_add(1)];
        for (bits, class) in edges.into_iter().zip([before, class, class, after]) {
            let plain = Ipv4Addr::from_bits(bits);
            let six_to_four = format!("2002:{:x}:{:x}::1", bits >> 16, bits & 0xffff);
            let (mapped, nat64) = (format!("::ffff:{plain}"), format!("64:ff9b::{plain}"));
            for form in [plain.to_string(), mapped, nat64, six_to_four] {
                assert_eq!(classify(form.parse().unwrap()), class, "{form}");
            }
        }
    }
}

#[test]
fn each_ipv6_range_ends_where_it_should() {
    for (range, class, before, after) in [
        ("::1/128", Private, Forbidden, Forbidden),
        ("64:ff9b:1::/48", Sensitive, Forbidden, Forbidden),
        ("2000::/3", Public, Forbidden, Forbidden),
        ("2001::/32", Forbidden, Public, Private),
        ("2001:100::/24", Private, Private, Public),
        ("2001:db8::/32", Private, Public, Public),
        ("3fff::/20", Private, Public, Public),
        ("fc00::/7", Private, Forbidden, Forbidden),
        ("fd00:ec2::/32", Sensitive, Private, Private),
        ("fd20:ce::/32", Sensitive, Private, Private),
        ("fe80::/10", Sensitive, Forbidden, Private),
        ("ff00::/8", Forbidden, Private, Forbidden),
    ] {
        let range: ipnet::Ipv6Net = range.parse().unwrap();
        let (first, last) = (range.network().to_bits(), range.broadcast().to_bits());
        let edges = [first - 1, first, last, last.wrapping_add(1)];
        let classes = edges.map(|bits| classify(IpAddr::V6(bits.into())));
        assert_eq!(classes, [before, class, class, after], "{range}");
    }
}

#[test]
fn only_what_the_operator_lists_may_be_private() {
    let settings: Settings = toml::from_str(
        "private = [
            {hosts = ['*.corp.example']},
            {hosts = ['db.example'], networks = ['10.1.0.0/16'], ports = [5432], tenants = ['acme']},
            {networks = ['100.64.0.0/10', '169.254.7.0/24', '198.18.0.0/15']},
        ]",
    )
    .unwrap();
    let listeners = ["0.0.0.0:7420", "10.0.0.9:9090"].map(|text| text.parse().unwrap());
    let access = PrivateAccess::new(&settings.private, &Sets::default(), listeners.into()).unwrap();
    let local = ["1.2.3.4".parse().unwrap()];
    for (tenant, host, to, permitted) in [
        ("acme", "example.com", "1.2.3.5:443", true),
        ("acme", "example.com", "1.2.3.4:443", false),
        ("acme", "example.com", "[64:ff9b::1.2.3.4]:443", false),
        ("acme", "example.com", "10.1.0.1:443", false),
        ("acme", "example.com", "100.64.0.1:443", false),
        ("acme", "a.corp.example", "10.1.0.1:443", true),
        ("acme", "a.corp.example", "1.2.3.4:443", true),
        ("acme", "a.corp.example", "169.254.169.254:80", false),
        ("acme", "a.corp.example", "0.0.0.0:80", false),
        ("acme", "a.corp.example", "127.0.0.5:7420", false),
        ("acme", "a.corp.example", "[::ffff:127.0.0.1]:7420", false),
        ("acme", "a.corp.example", "1.2.3.4:7420", false),
        ("acme", "a.corp.example", "10.0.0.9:9090", false),
        ("acme", "a.corp.example", "10.0.0.9:7420", true),
        ("acme", "db.example", "10.1.0.1:5432", true),
        ("acme", "db.example", "10.2.0.1:5432", false),
        ("acme", "db.example", "10.1.0.1:22", false),
        ("other", "db.example", "10.1.0.1:5432", false),
        ("acme", "10.1.0.1", "10.1.0.1:5432", false),
        ("acme", "100.64.0.1", "100.64.0.1:80", true),
        ("acme", "100.100.100.200", "100.100.100.200:80", false),
        ("acme", "169.254.7.1", "169.254.7.1:80", true),
        ("acme", "198.18.0.1", "198.18.0.1:80", false),
    ] {
        let (name, to) = (Host::parse(host).unwrap(), to.parse().unwrap());
        assert_eq!(access.permits(tenant, &name, to, &local), permitted, "{tenant} {host} {to}");
    }
}

#[test]
fn a_denied_range_also_covers_resolved_and_wrapped_addresses() {
    let operator = Layer::compile(None, &strings(&["1.2.3.0/24"]), &Sets::default()).unwrap();
    let sandbox = Layer::compile(Some(&strings(&["*"])), &[], &Sets::default()).unwrap();
    let layers = Layers { ceilings: Vec::new(), sandbox: Arc::new(sandbox) };
    let judge = Judge { operator: &operator, layers: &layers };
    let passes = |ip: &str| judge.address(SocketAddr::new(ip.parse().unwrap(), 443)).is_ok();
    let addresses = ["1.2.2.255", "1.2.3.0", "64:ff9b::1.2.3.255", "1.2.4.0"];
    assert_eq!(addresses.map(passes), [true, false, false, true]);
}
