use std::collections::BTreeMap;

use blastwall_oci::dockerfile::{
    Action, Config, Invalid, Origin, Plan, Run, SCRIPT_PATH, Source, State, Transfer, decode,
};

fn pairs(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

/// The actions of all needed stages, and the target's settings.
fn evaluate(text: &str, args: &[(&str, &str)]) -> Result<(Vec<Action>, Config), Invalid> {
    let plan = Plan::read(text, &pairs(args), None)?;
    let (mut actions, mut states) = (Vec::new(), BTreeMap::<usize, State>::new());
    for &index in &plan.needed {
        let mut state = match plan.stages[index].origin {
            Origin::Stage(parent) => states[&parent].clone(),
            Origin::Image(_) => {
                Config { cmd: vec!["inherited".into()], ..Config::default() }.into()
            }
        };
        actions.extend(plan.steps(index, &mut state)?.into_iter().map(|step| step.action));
        states.insert(index, state);
    }
    Ok((actions, states.pop_last().unwrap().1.config))
}

fn last(body: &str) -> Action {
    evaluate(&format!("FROM image\n{body}"), &[]).unwrap().0.pop().unwrap()
}

fn run(body: &str) -> Run {
    let Action::Run(run) = last(body) else { panic!("{body} is no RUN") };
    run
}

fn transfer(body: &str) -> Transfer {
    let Action::Transfer(transfer) = last(body) else { panic!("{body} is no COPY") };
    transfer
}

#[test]
fn words_are_expanded_and_unquoted() {
    for (word, expected) in [
        ("$A-${A}x$Ax", "a.tar.gz-a.tar.gzx"),
        (r#""x $A \" \$ \n"'$A \'"#, r#"x a.tar.gz " $ \n$A \"#),
        (r"one\ two\$A$", "one two$A$"),
        ("${EMPTY:-d}|${EMPTY-d}|${NONE-d}|${NONE:-${A}}", "d||d|a.tar.gz"),
        ("${EMPTY:+d}|${EMPTY+d}|${NONE+d}|${A:?}", "|d||a.tar.gz"),
        ("${A#*.}|${A##*.}|${A%.*}|${A%%.*}|${A#x}", "tar.gz|gz|a.tar|a|a.tar.gz"),
        ("${A/./_}|${A//./_}|${A/.gz}", "a_tar.gz|a_tar_gz|a.tar"),
        ("/x:$PATH", "/x:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"),
    ] {
        let text = format!("ENV A=a.tar.gz EMPTY=\nENV OUT={word}\nRUN true");
        assert_eq!(run(&text).env["OUT"], expected, "{word}");
    }
}

#[test]
fn arguments_and_variables_have_their_scopes() {
    let text = "ARG BASE=one GLOBAL=g HIDDEN=h\nFROM ${BASE} AS first\n\
        ARG GLOBAL GIVEN=no TARGETARCH UNSET\nARG BOTH=arg\nENV BOTH=env A=1\nENV A=2 B=$A\n\
        ENV OLD  two \"words\" $GIVEN\nFROM First\nRUN true";
    let given = [("GIVEN", "yes"), ("BASE", "two"), ("STRAY", "")];
    let plan = Plan::read(text, &pairs(&given), None).unwrap();
    assert_eq!(plan.stages[0].origin, Origin::Image("two".into()));
    assert_eq!(Vec::from_iter(plan.unused_args), ["STRAY"]);

    let (mut actions, config) = evaluate(text, &given).unwrap();
    let mut env = pairs(&[("A", "2"), ("B", "1"), ("BOTH", "env"), ("OLD", "two words yes")]);
    assert_eq!(config.env, env);
    env.extend(pairs(&[("GIVEN", "yes"), ("GLOBAL", "g"), ("TARGETARCH", "amd64")]));
    assert!(matches!(actions.pop(), Some(Action::Run(run)) if run.env == env));
}

#[test]
fn commands_in_every_form() {
    assert_eq!(run("RUN a \\\n  # note\n\n  && b $X").argv, ["/bin/sh", "-c", "a   && b $X"]);
    assert_eq!(run(r#"RUN ["a", "$X\n <<B"]"#).argv, ["a", "$X\n <<B"]);
    assert_eq!(run("RUN [ -f a ]").argv[2], "[ -f a ]");
    assert_eq!(run("RUN echo '<<A' <<< b").argv[2], "echo '<<A' <<< b");
    assert_eq!(run("SHELL [\"bash\", \"-ec\"]\nRUN a").argv, ["bash", "-ec", "a"]);
    assert_eq!(run("RUN <<-END\n\ta\n# kept\n\tEND").argv[2], "a\n# kept\n");
    let both = "cat <<A >a && cat <<'B' >b\nFROM 1\nA\n2 \\\nB\n";
    assert_eq!(run(&format!("RUN {both}")).argv[2], both);
    let script = run("USER app\nWORKDIR /a\nWORKDIR b/../c\nRUN <<END\n#!/bin/python\nEND");
    assert_eq!(
        (script.argv, script.script.unwrap()),
        (vec![SCRIPT_PATH.into()], "#!/bin/python\n".into())
    );
    assert_eq!((script.user.unwrap(), script.workdir), ("app".into(), "/a/c".into()));
}

#[test]
fn an_entrypoint_drops_only_an_inherited_cmd() {
    let config = |body| evaluate(&format!("FROM image\n{body}"), &[]).unwrap().1;
    assert_eq!(config("EXPOSE 80").cmd, ["inherited"]);
    assert!(config("ENTRYPOINT [\"a\"]").cmd.is_empty());
    let both = config("CMD [\"b\"]\nENTRYPOINT a $X");
    assert_eq!((both.entrypoint.join("|"), both.cmd), ("/bin/sh|-c|a $X".into(), vec!["b".into()]));
}

#[test]
fn copies_have_absolute_destinations_and_sources_inside_their_top() {
    for (written, expected) in
        [(".", "/w/"), ("a", "/w/a"), ("a/", "/w/a/"), ("..", "/"), ("/b", "/b")]
    {
        assert_eq!(transfer(&format!("WORKDIR /w\nCOPY x {written}")).destination, expected);
    }
    let copy =
        transfer("ARG U=7\nADD --link --chown=$U:g --chmod=640 [\"../a b\", \"./\", \"/$U\"]");
    assert_eq!(copy.sources, [Source::Path("a b".into()), Source::Path(String::new())]);
    assert_eq!(
        (copy.owner.unwrap(), copy.mode, copy.destination),
        ("7:g".into(), Some(0o640), "/7".into())
    );
    let inline = |name: &str, text: &str| Source::Inline { name: name.into(), text: text.into() };
    let documents = transfer("ARG U=7\nCOPY <<a <<\"b\" /d/\n'$U' \\$U\na\n$U\nb");
    assert_eq!(documents.sources, [inline("a", "'7' $U\n"), inline("b", "$U\n")]);
}

#[test]
fn only_the_stages_that_the_target_needs_are_planned() {
    let text = "FROM a AS one\nFROM --platform=linux/arm64 b AS two\nFROM one AS three\n\
        COPY --from=tool:1 /a /b\nFROM --platform=$BUILDPLATFORM c\nCOPY --from=2 /a /b";
    let needed = |target| {
        let plan = Plan::read(text, &BTreeMap::new(), target).map_err(|error| error.to_string())?;
        Ok::<Vec<_>, String>(plan.needed.iter().map(|&index| plan.stages[index].line).collect())
    };
    assert_eq!(needed(None).unwrap(), [1, 4, 3, 5]);
    assert_eq!(needed(Some("ONE")).unwrap(), [1]);
    assert!(needed(Some("two")).unwrap_err().starts_with("line 2: FROM --platform"));
    assert_eq!(needed(Some("x")).unwrap_err(), "no stage is named `x`; it has: one, two, three");
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean = "FROM image\nENV A=1 \\\n B=2\nRUN <<END\na\nEND\nCOPY a b\n";
    for variant in [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.replace('\n', "\r"),
        clean.replace("FROM", "  from").replace("ENV ", "env\t").replace("COPY", "\n\nCopy"),
        clean.replace("\\\n", "\\ \t\n").replace("b\n", "b  "),
        format!("# syntax=any\n# escape=`\n{}", clean.replace('\\', "`")),
    ] {
        assert_eq!(evaluate(&variant, &[]), evaluate(clean, &[]), "{variant:?}");
    }
    let wide = clean.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(decode(wide).unwrap_err().problem, "it is UTF-16; save it as UTF-8");
    assert_eq!(decode(b"FROM a\n# caf\xe9".into()).unwrap_err().line, Some(2));
}

#[test]
fn what_is_not_supported_is_refused_by_name_and_line() {
    for (line, named) in [
        ("ONBUILD RUN a", "`ONBUILD` is not supported"),
        ("fetch a", "`FETCH` is not supported"),
        ("RUN --mount=type=cache,target=/a b", "RUN --mount is not supported"),
        ("COPY --parents a b", "COPY --parents is not supported"),
        ("ENV --x=1", "ENV --x is not supported"),
        ("ADD --from=a b c", "ADD --from"),
        ("ADD https://example.com/a /a", "a URL"),
        ("ADD git@example.com:a.git /a", "Git"),
        ("COPY --chmod=+x a b", "octal"),
        ("COPY --from=$A a b", "without variables"),
        ("COPY --from=0 a b", "no earlier stage"),
        ("COPY --from=later a b\nFROM b AS later", "must end before"),
        ("COPY a", "two arguments"),
        ("FROM b AS One", "named `one` too"),
        ("FROM $NONE", "names no image"),
        ("ENV A", "no `=`"),
        ("ENV A=\"b", "not closed"),
        ("ENV A=${B", "no `}`"),
        ("WORKDIR ${B:?set it}", "`B` is not set. set it"),
        ("SHELL bash", "JSON"),
        ("RUN", "no command"),
        ("RUN cat <<END", "no line ends the document `END`"),
    ] {
        let refusal = evaluate(&format!("FROM a AS one\n\nRUN a \\\n b\n{line}"), &[]).unwrap_err();
        assert!(refusal.line == Some(5) && refusal.problem.contains(named), "{line}: {refusal}");
    }
    assert_eq!(evaluate("# only\n", &[]).unwrap_err().to_string(), "it has no FROM");
    assert!(evaluate("RUN a\nFROM b", &[]).unwrap_err().problem.contains("before the first FROM"));
}

#[test]
fn variables_cannot_grow_without_bound() {
    let text = format!("FROM a\nENV A=xx\n{}", "ENV A=$A$A\n".repeat(60));
    assert_eq!(evaluate(&text, &[]).unwrap_err().problem, "the variables expand too far");
    let nested = format!("FROM a\nENV A={}", "${A:-".repeat(100_000));
    assert!(evaluate(&nested, &[]).unwrap_err().problem.contains("nested too deeply"));
}

proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config::with_cases(3000))]

    #[test]
    fn a_refusal_of_any_text_names_a_line_of_it(
        body in r#"((FROM|RUN|COPY|ADD|ENV|ARG|CMD|SHELL|WORKDIR) ([aé$:#%/*=,{}\[\]"'\\ \n-]|<<|\$\{a|--from=){0,12}\n){1,3}"#,
    ) {
        let text = format!("FROM a\n{body}");
        if let Err(refusal) = evaluate(&text, &[]) {
            assert!((2..=text.lines().count()).contains(&refusal.line.unwrap()), "{refusal}");
        }
    }
}
