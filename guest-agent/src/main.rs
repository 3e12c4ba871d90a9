fn main() -> std::process::ExitCode {
    blastwall_guest_agent::run()
}
