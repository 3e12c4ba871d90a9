//! The flags that limit a sandbox's rates, and how those rates are shown.

use blastwall_protocol::rest::Rates;

#[derive(clap::Args)]
#[command(next_help_heading = "Sandbox")]
pub struct RateOptions {
    /// Limit its CPU time; 100 is one host core
    #[arg(long, value_name = "PERCENT")]
    cpu_percent: Option<u64>,
    /// Limit its disk's bytes a second, such as 50M
    #[arg(long, value_name = "SIZE", value_parser = bytes)]
    disk_rate: Option<u64>,
    /// Limit its disk's operations a second
    #[arg(long, value_name = "N")]
    disk_ops: Option<u64>,
    /// Limit its network's bytes a second in each direction, such as 512K
    #[arg(long, value_name = "SIZE", value_parser = bytes)]
    network_rate: Option<u64>,
}

impl From<RateOptions> for Rates {
    fn from(options: RateOptions) -> Self {
        Self {
            cpu_percent: options.cpu_percent,
            disk_bytes_per_second: options.disk_rate,
            disk_ops_per_second: options.disk_ops,
            network_bytes_per_second: options.network_rate,
        }
    }
}

pub fn show(rates: Rates) -> String {
    let parts = [
        rates.cpu_percent.map(|percent| format!("CPU {percent}%")),
        rates.disk_bytes_per_second.map(|bytes| format!("disk {} KiB/s", bytes >> 10)),
        rates.disk_ops_per_second.map(|ops| format!("disk {ops} operations/s")),
        rates.network_bytes_per_second.map(|bytes| format!("network {} KiB/s", bytes >> 10)),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// A bare number counts bytes, and every unit is binary.
fn bytes(text: &str) -> Result<u64, String> {
    let text = text.trim().to_lowercase();
    let text = text.trim_end_matches("/s");
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let shift = match unit {
        "" | "b" => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        _ => return Err("the unit must be K, M or G, which count bytes and not bits".to_owned()),
    };
    match number.trim().parse::<f64>().map(|number| number * f64::from(1 << shift)) {
        Ok(rate) if rate >= 1.0 => Ok(rate as u64),
        _ => Err("expected a number of bytes, such as 512K or 50M".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_in_bytes() {
        for (text, rate) in [("65536", 1 << 16), ("512k", 1 << 19), (" 1.5 MiB/s", 3 << 19)] {
            assert_eq!(bytes(text), Ok(rate));
        }
        for text in ["", "0", "-1M", "nan", "10Mbit"] {
            assert!(bytes(text).is_err(), "{text}");
        }
    }
}
