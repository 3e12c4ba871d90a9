//! The variables that change what a command does. No such list is complete.

/// In each list, a `*` at either end stands for any characters.
const CHOOSE_THE_PROGRAM: &str = "PATH HOME ENV SHELL SHELLOPTS BASH* EXECIGNORE POSIXLY_CORRECT \
    PS0 PS1 PS2 PS4 PROMPT_COMMAND TEXTDOMAIN* ZDOTDIR LD_* GCONV_PATH GLIBC_TUNABLES LOCPATH \
    GIT_CONFIG* GIT_SSH* GIT_EXEC_PATH GIT_EXTERNAL_DIFF GIT_PROXY_COMMAND GIT_ALLOW_PROTOCOL \
    GIT_TEMPLATE_DIR *ASKPASS *PAGER *EDITOR VISUAL BROWSER LESSOPEN LESSCLOSE *_RSH TAR_OPTIONS";

const LOAD_CODE: &str = "*PATH *_HOME *_OPTIONS *_OPTS *OPT *FLAGS *_CONFIG *_CONFIG_* *CONFIG \
    *_COMMAND *_CMD *_WRAPPER *_PROXY *_PLUGINS GIT_* XDG_* PYTHON* PYTEST_* PIP_* UV_* NODE_* \
    YARN_* PERL* RUBY* GEM_* BUNDLE_* LUA_* PHPRC PHP_INI_* CARGO_* RUSTC* RUSTDOC* RUSTUP_* \
    GOENV GOPROXY GOROOT GOTOOLCHAIN CC CXX CPP LD AR MAKE* TF_CLI_* DOCKER_* OPENSSL_* LESS* \
    WGETRC VIMINIT EXINIT";

const HARMLESS: &str = "GIT_AUTHOR_* GIT_COMMITTER_* GIT_TERMINAL_PROMPT PYTHONUNBUFFERED \
    PYTHONDONTWRITEBYTECODE PYTHONHASHSEED PYTHONUTF8 NODE_ENV CARGO_TERM_* BASH_REMATCH";

/// The shell itself fills these with text that a line can choose.
const FILLED_BY_THE_SHELL: &str =
    "_ REPLY OPTARG MAPFILE PWD OLDPWD DIRSTACK FUNCNAME HOSTNAME BASH_* SUDO_*";

/// The shell evaluates what is assigned to these as arithmetic.
pub const INTEGERS: [&str; 7] =
    ["RANDOM", "SRANDOM", "SECONDS", "OPTIND", "HISTCMD", "BASHPID", "MAILCHECK"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    /// It decides which program a name means, or holds a command that another one runs.
    ChoosesTheProgram,
    /// It gives a program code or settings. That is no more than a script can do, so it matters
    /// only to a policy that would not allow any script.
    LoadsCode,
}

pub fn is_name(text: &str) -> bool {
    !text.is_empty() && name_at(text).len() == text.len()
}

/// The name that `text` starts with, or nothing.
pub fn name_at(text: &str) -> &str {
    if text.starts_with(|c: char| c.is_ascii_digit()) {
        return "";
    }
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').next().unwrap_or_default()
}

pub fn effect(name: &str, value: Option<&str>) -> Option<Effect> {
    let switched_off = listed("*PAGER *EDITOR", name) && matches!(value, Some("" | "cat" | "true"));
    if switched_off || listed(HARMLESS, name) {
        return None;
    }
    // An `env` entry named `PATH=/tmp:` would reach the program as a `PATH`.
    if listed(CHOOSE_THE_PROGRAM, name) || name.contains('=') {
        return Some(Effect::ChoosesTheProgram);
    }
    let in_any_case = listed("*_PROXY NPM_CONFIG_*", &name.to_ascii_uppercase());
    (in_any_case || listed(LOAD_CODE, name)).then_some(Effect::LoadsCode)
}

pub fn is_filled_by_the_shell(name: &str) -> bool {
    listed(FILLED_BY_THE_SHELL, name)
}

fn listed(list: &str, name: &str) -> bool {
    list.split(' ').any(|entry| {
        let text = entry.trim_matches('*');
        match (entry.starts_with('*'), entry.ends_with('*')) {
            (true, true) => name.contains(text),
            (true, false) => name.ends_with(text),
            (false, true) => name.starts_with(text),
            (false, false) => name == text,
        }
    })
}
