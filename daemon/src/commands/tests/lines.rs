//! Lines and their answers. None of them is run.

use std::collections::BTreeMap;

use blastwall_protocol::rest::Action::{Allow, Ask, Deny};

use super::{expect, judge, rules};
use crate::commands::{Rules, Submitted};

/// It asks for something, so that a doubt (`Ask`) differs from a command that was found (`Deny`).
fn deny_list() -> Rules {
    rules(Allow, &[], &["git push *"], &["terraform destroy *", "rm -rf *", "halt *"])
}

fn allow_list() -> Rules {
    let allow = [
        "git status *",
        "ls *",
        "echo *",
        "cd *",
        "pytest *",
        "printf *",
        "[ *",
        "cat src/*",
        "sudo apt-get update",
        "sudo -u *",
        "> /tmp/*",
        "PYTHONPATH=*",
    ];
    rules(Deny, &allow, &[], &[])
}

#[test]
fn ordinary_commands_pass_a_deny_list() {
    let table = r#"
        cd x && FOO=1 pytest -q "$f" | tail
        PYTHONPATH=src CI=1 python -m pytest -x 2>&1 | head -n 50
        export RUST_LOG=debug OUT=$PWD/out; cargo test >log 2>&1 &
        GIT_PAGER=cat git log --oneline -5
        git -C "$dir" status
        git commit -m "$message"
        git commit -m push
        git add -A && git commit -m "$(cat <<'EOF'⏎Don't halt (really :)⏎⏎`halt` and $(halt) "⏎EOF⏎)"
        cat > "${dir}/a.py" <<'EOF'⏎print("$(halt)")⏎EOF
        cat <<EOF > "${dir}/$(basename "$f")"⏎home is $HOME, \$(halt) \⏎ goes on⏎EOF⏎ls
        cat <<A <<-B⏎halt⏎A⏎	halt⏎	B
        python3 - <<'PY'⏎for i in range(3): print(((i)))⏎PY
        for f in *.py; do echo "${f%.py}" "${f//a/b}" "${#f}" "${f:0:2}"; done
        for i in {1..5}; do echo $((i * 2 + 1)); done
        for ((i = 0; i < 3; i++)); do echo "$i"; done
        i=0; while [ $i -lt 3 ]; do i=$((i + 1)); ((n += (i << 1) )); done
        while IFS= read -r line; do printf '%s\n' "$line"; done < list
        if [[ -f a && $b =~ ^(x|y)+$ ]]; then echo "${BASH_REMATCH[1]}"; elif true; then :; else exit $?; fi
        n=$(wc -l < a); [[ $n -gt 3 ]] && echo many
        case "$1" in a|b) echo one;; *) echo other;; esac
        f() { local a="$1" b; echo "${a:-none}"; }; f x
        files=(a b "c d"); ls "${files[@]}" "${files[0]}"
        set -euo pipefail; shopt -s nullglob; ls
        find . -name '*.pyc' -exec rm {} +
        find "$dir" -name "$name" -exec grep -l "$text" {} \;
        git ls-files -z | xargs -0 -n 10 grep -n x
        rm -f a *.pyc "./$f" ~/b
        diff <(sort a) <(sort b) > >(tee c)
        awk '{print $1}' a | sed 's#(a)#b#' # halt
        echo halt 'halt; halt' "a \"; halt" \; halt '$(halt)' "\$(halt)" $'a\tb'
        curl -s \⏎  -H "a: b" \⏎  "$url" &&⏎  echo done
        x=$(curl -s \⏎ "$url" | jq .a # it's fine⏎)
        timeout 5 sudo -u app env A=1 nice -n 5 ./run.sh
        bash ./build.sh; sh ~/a.sh; bash -lc 'make test'; bash --version
        "$HOME/bin/tool" a; ~/bin/tool
        command -v halt
        ./set -k; bin/enable a; printf '100%%n\n'
        pip install pkg[extra] && terraform plan -destroy
        sleep 1 & wait $!; time ls; ! ls
        ls &>/dev/null; echo é ✓ >&2; exec 3>&-
        echo $() `date` "$(echo "$(echo ")")")"
    "#;
    expect(&deny_list(), Allow, table);
}

#[test]
fn a_denied_command_is_found_wherever_it_stands() {
    let table = r#"
        a | halt
        a |& halt
        a && b || halt
        a & halt
        a⏎halt
        a # b⏎halt
        (halt)
        ( (halt) )
        ((halt) )
        ((a) | ( (halt) ))
        ((halt))
        !(halt)
        { halt; }
        time halt
        coproc halt
        if halt; then a; fi
        if a; then b; elif halt; then c; fi
        if a; then b; else halt; fi
        while halt; do a; done
        until a; do halt; done
        for a in $(halt); do b; done
        for ((i = 0; ; i++)); do halt; done
        for ((i = $(halt); ; )); do a; done
        case $(halt) in a) b;; esac
        case a in $(halt)) b;; esac
        case a in a) b;; *) halt;; esac
        f() { halt; }
        function f { a; } > $(halt)
        a $(halt)
        a "b $(halt)"
        a `halt`
        a "`b \`halt\``"
        a $(b # )⏎halt)
        a <(halt)
        a > >(halt)
        a=$(halt)
        a=(b $(halt))
        a=([0]=$(halt))
        export a=$(halt)
        a > $(halt)
        a <<< $(halt)
        a <<E⏎$(halt)⏎E
        a <<E⏎'`halt`'⏎E
        a <<E⏎$\⏎(halt)⏎E
        a <<E $(b; halt)⏎c⏎E
        a <<'E'; halt⏎b⏎E
        a <<'E'⏎b\⏎E⏎halt
        a "$(b <<'E'⏎'⏎E⏎halt⏎)"
        a ${b:-$(halt)}
        a "${b/c/$(halt)}"
        a ${b[$(halt)]}
        a ${b:$(halt)}
        a $((1 + $(halt)))
        (( $(halt) ))
        [[ -n $(halt) ]]
        [[ a == b || ! ( c =~ $(halt) ) ]]
        { a; } > $(halt)
        eval a; halt
        git push; halt
    "#;
    expect(&deny_list(), Deny, table);
}

#[test]
fn quotes_paths_and_wrappers_do_not_hide_a_command() {
    let table = r#"
        'halt'
        h"a"l\t
        ha\⏎lt
        $'\x68a\154t'
        $"halt"
        /sbin/halt
        "$dir"/halt
        A=1 >a 2>&1 halt
        sudo -nu root A=1 halt
        env -i -u A --chdir=/ B="$c" halt
        command -p -- halt
        builtin exec halt
        nohup nice -5 ionice -c3 setsid -f stdbuf -oL halt
        timeout -k 1 --signal KILL 5 halt
        a | time -p halt
        flock -w 1 lock taskset -c 0 chrt -i 0 chroot / busybox halt
        xargs halt
        xargs -I{} halt {}
        xargs terraform
        xargs -I % terraform %
        find . -exec halt \;
        find . -exec a {} + -o -execdir halt {} +
        find . "$action" halt \;
        sh -c halt
        /bin/bash -lc 'a; halt'
        bash -euo pipefail -c -- "sh -c 'env halt'"
        find . -exec sh -c 'halt "$1"' _ {} \;
    "#;
    expect(&deny_list(), Deny, table);
}

#[test]
fn what_cannot_be_judged_is_not_allowed() {
    let table = r#"
        eval a
        command eval a
        source a
        . a
        trap a EXIT
        alias a=b
        hash -p /a b
        jobs -x a
        watch a
        su -c a
        zsh -c a
        git -c alias.a=b a
        a | sh
        bash
        bash -s a
        bash -i
        bash <<E⏎a⏎E
        bash /dev/stdin
        bash /proc/self/fd/0
        bash <(a)
        bash -c "$a"
        bash --rcfile a -c b
        sh -c '[[ a || b ]]'
        sudo -s
        chroot /
        env -S 'a b'
        env $a b
        timeout "$a" 5 b
        xargs sh -c
        xargs env
        xargs -I{} sh -c 'a {}'
        find . -exec {} \;
        find . $a
        $a
        "$a" b
        $(a) b
        ha?t
        {halt,a}
        /sbin/h[a]lt
        ! time ! a
        time -- a
        a 'b
        a $(b
        a )
        if a; then
        a <<E⏎b
        select a in b; do c; done
        set -k
        set -o history
        shopt -s expand_aliases
        PATH=/tmp a
        PATH+=:/tmp
        export PATH=/tmp:$PATH
        export "$a"
        export $(a)
        env LD_PRELOAD=a b
        sudo BASH_ENV=a b
        GIT_SSH_COMMAND=a git fetch
        GIT_CONFIG_COUNT=1 git fetch
        PAGER=a git log
        declare -x PATH=a
        declare -n a=PATH
        local PATH
        unset PATH
        read PATH
        read -a PATH
        printf -v PATH a
        printf 'a%ln' PATH
        printf -v a -- %n PATH
        sh -c 'a+=/b'
        sh -c "$'a'"
        getopts a PATH
        mapfile -C a
        for PATH in a; do b; done
        : ${PATH:=a}
        : $((PATH = 1))
        let PATH=1
        a {PATH}>b
        BASH_CMDS[a]=b
        a='b[$(halt)]'; echo $((a))
        a='b[$(halt)]'; [[ $a -eq 1 ]]
        a='b[$(halt)]'; echo ${c[a]}
        a='b[$(halt)]'; echo ${!a}
        a='b[$(halt)]'; [ -v "$a" ]
        : 'b[$(halt)]'; echo $((_))
        a=(["${b:-"\$\(halt\)"}"]=1)
        declare -a a='(<(halt))'
        OPTIND='b[$(halt)]'
        declare -i a='b[$(halt)]'
        declare -a a='($(halt))'
        read 'b[$(halt)]'
        unset 'b[$(halt)]'
        [[ -v 'b[$(halt)]' ]]
        echo ${a@P}
    "#;
    expect(&deny_list(), Ask, table);
    expect(&rules(Allow, &[], &[], &["halt *"]), Deny, table);
    expect(&rules(Ask, &["*"], &[], &[]), Ask, table);
    expect(&rules(Deny, &["*"], &["git push *"], &[]), Deny, table);
    expect(&rules(Allow, &["ls"], &[], &[]), Allow, table);
}

#[test]
fn lines_that_the_parser_and_a_shell_read_differently_are_not_allowed() {
    let table = r#"
        a <(b)#; halt
        a=(b)#; halt
        a=(b)c halt
        a[ #]=1; halt
        a \$'\' ; halt #'
        a $'\' ; halt #'
        a "$\⏎(halt)"
        a <<E⏎E\⏎⏎halt⏎E
        a <<E⏎b\⏎E⏎'$(halt)'⏎E
        a $(b <<E⏎E)⏎halt⏎E⏎)
        a <<E; halt; b $(⏎E⏎)
        a $(( (1+(2)) << b ))⏎halt⏎b
        (( (1+(2)) << b ))⏎halt⏎b⏎))
        a ${b:-<<c}⏎halt⏎c
        ((a; '$(halt)'))
        a $(('$(halt)'))
        a $((halt) )
        a "${b:-'$(halt)'}"
        a "${b:-"$"(halt)}"
        a ${b:-<(halt)}
        a ${ halt; }
        a $[b]
        a {$,}{b@P}
        a {Z..a}'$(halt)'
        a >&'$(halt)'
        >&-halt
        a &>b halt
        [[ a =~ b|#c ]]; halt⏎]]
        ( case a in esac | halt )⏎;; esac )
        a 99999999999>b
    "#;
    expect(&rules(Allow, &[], &[], &["halt *"]), Deny, table);
}

#[test]
fn an_allow_list_passes_only_lines_whose_every_part_it_names() {
    let allowed = r#"
        git status
        cd "$dir" && FOO=1 pytest -q $files 2>&1 >/dev/null
        PYTHONPATH=src pytest
        echo "$(git status -s)" > /tmp/out
        timeout 5 env A=1 git status
        /bin/sh -c 'ls; ls'
        ls | xargs ls
        sudo apt-get update
        sudo -u app ls
        cat src/a/b.rs
        for i in 1 2; do echo $((i + 1)); done
        [ "$a" = b ] && [[ -f $a ]]
    "#;
    expect(&allow_list(), Allow, allowed);
    let denied = r#"
        git
        git statusx
        git -C a status
        git "$a"
        git stat*
        ./git status
        /tmp/git status
        /usr/bin/git status
        GIT status
        ./env git status
        git status; id
        echo $(id)
        timeout 5 id
        env
        sudo ls
        sudo -u app id
        apt-get update
        bash script.sh
        cat src/../.env
        cat src/a b
        cat "src/$a"
        echo a > b
        echo a >> ~/.local/bin/git
        echo a > /tmp/../etc/a
        echo a > "/tmp/$a"
        echo a &> b
        echo a >& b
        echo a 1<> b
        { ls; } >| b
        > b
        NODE_OPTIONS=a ls
        https_proxy=a ls
        GIT_DIR=a git status
        a=$(ls); echo $((a))
        echo $(($(ls)))
        printf "$a" b
        [ $a ]
        ls; ((id))
        a=1
    "#;
    expect(&allow_list(), Deny, denied);
}

#[test]
fn the_request_s_variables_count_as_assignments() {
    let with = |rules: &Rules, name: &str, value: &str| {
        let env = BTreeMap::from([(name.into(), value.into())]);
        let argv = rules.judge(Submitted::Argv(&["ls".into()]), &env).action;
        (argv, rules.judge(Submitted::Line("echo $((n))"), &env).action)
    };
    for name in ["PATH", "LD_PRELOAD", "BASH_ENV", "GIT_CONFIG_KEY_0", "BASH_FUNC_ls%%", "PATH=a"] {
        assert_eq!(with(&deny_list(), name, "a"), (Ask, Ask), "{name}");
        assert_eq!(with(&allow_list(), name, "a"), (Deny, Deny), "{name}");
    }
    assert_eq!(with(&deny_list(), "NODE_OPTIONS", "a"), (Allow, Allow));
    assert_eq!(with(&allow_list(), "NODE_OPTIONS", "a"), (Deny, Deny));
    assert_eq!(with(&allow_list(), "n", "7"), (Allow, Allow));
    assert_eq!(with(&deny_list(), "n", "a[$(halt)]"), (Allow, Ask));
}

#[test]
fn an_argv_has_no_syntax_but_its_wrappers_count() {
    for (argv, action) in [
        (&["echo", "$(halt)", ";", "halt"][..], Allow),
        (&["terraform", "*"], Allow),
        (&["/sbin/halt"], Deny),
        (&["env", "sh", "-c", "a; halt"], Deny),
        (&["env", "PATH=/tmp", "ls"], Ask),
        (&["bash"], Ask),
    ] {
        let words: Vec<String> = argv.iter().map(|&word| word.into()).collect();
        let answer = deny_list().judge(Submitted::Argv(&words), &BTreeMap::new());
        assert_eq!(answer.action, action, "{argv:?}");
    }
}

#[test]
fn the_answer_names_the_strictest_part_and_its_rule() {
    let (deny, allow) = (deny_list(), allow_list());
    for (rules, line, rule, why) in [
        (
            &deny,
            "ls; git push 'a b'",
            Some("git push *"),
            "`git push 'a b'` matches the ask rule `git push *`.",
        ),
        (
            &deny,
            "git push; terraform $a",
            Some("terraform destroy *"),
            "`terraform $a` may match the deny rule `terraform destroy *`.",
        ),
        (
            &deny,
            "halt '\x1b[2J\n\u{202e}'",
            Some("halt *"),
            r"`halt \u{1b}[2J\n\u{202e}` matches the deny rule `halt *`.",
        ),
        (&deny, "ls; $a b", None, "`$a b` cannot be judged: the program's name is computed."),
        (&deny, "PATH=a ls", None, "Setting `PATH` cannot be judged: it changes what commands do."),
        (&allow, "ls | wc -l", None, "No rule matches `wc -l`, and the default is deny."),
        (&allow, "ls > a", None, "No rule matches `> a`, and the default is deny."),
        (
            &allow,
            "ls; cd",
            Some("ls *"),
            "`ls` matches the allow rule `ls *`. The other parts are allowed too.",
        ),
    ] {
        let answer = judge(rules, line);
        assert_eq!((answer.rule.as_deref(), answer.why.as_str()), (rule, why));
    }
    assert!(judge(&deny, &format!("halt {}", "é".repeat(9000))).why.len() < 400);
}

#[test]
fn an_option_s_value_is_found_in_any_place_and_spelling() {
    let rules = rules(Allow, &[], &[], &["curl -X DELETE *", "kubectl -n prod delete *"]);
    let denied = r"
        curl -X DELETE https://example.com/7
        curl https://example.com/7 -X DELETE
        curl -XDELETE https://example.com/7
        curl https://example.com/7 -sSX DELETE
        kubectl -nprod delete pod x
    ";
    expect(&rules, Deny, denied);
    expect(&rules, Allow, "curl https://example.com/DELETE -X GET\nkubectl -ntest delete pod x");
}
