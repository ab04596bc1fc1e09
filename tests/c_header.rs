//! The C header declares exactly the functions that the library exports, with the same types.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

/// By name, the return type and then the parameters' types, spelt as in Rust.
type Functions = BTreeMap<String, Vec<String>>;

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

fn is_exported(name: &str) -> bool {
    ["MV_", "Rabit", "trainyard_"].iter().any(|prefix| name.starts_with(prefix))
}

fn exported() -> Functions {
    let mut functions = Functions::new();
    for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/capi")).unwrap() {
        for item in read(file.unwrap().path()).split("fn ").skip(1) {
            let Some((name, rest)) = item.split_once('(').filter(|(name, _)| is_exported(name))
            else {
                continue;
            };
            let (parameters, rest) = rest.split_once(')').unwrap();
            let result = rest.split(['{', ';']).next().unwrap().replace("->", "");
            let parameters = parameters.split(',').filter_map(|one| Some(one.split_once(':')?.1));
            let types = [result.as_str()].into_iter().chain(parameters);
            functions.insert(name.into(), types.map(|name| name.trim().into()).collect());
        }
    }
    functions
}

/// The name and the Rust type of a C declaration such as `char *argv[]`.
fn translate(declaration: &str) -> (String, String) {
    let pointers = declaration.matches(['*', '[']).count();
    let words = declaration.replace(['*', '[', ']'], " ");
    let words: Vec<_> = words.split_whitespace().collect();
    let (name, base) = words.split_last().unwrap();
    let (pointer, base) = base.strip_prefix(&["const"]).map_or(("*mut ", base), |b| ("*const ", b));
    let base = match base.join(" ").as_str() {
        "void" if pointers == 0 => String::new(),
        "unsigned long" => "c_ulong".into(),
        "size_t" => "usize".into(),
        "float" => "f32".into(),
        plain @ ("void" | "char" | "int") => format!("c_{plain}"),
        same => same.into(),
    };
    (name.to_string(), pointer.repeat(pointers) + &base)
}

fn declared() -> Functions {
    let header = read("include/trainyard.h");
    let header = header.replace("void (*", "Callback ").replace(")(void *)", "");
    let declare = |line: &str| {
        let (head, parameters) = line.strip_suffix(");")?.split_once('(')?;
        let (name, result) = translate(head);
        let parameters = parameters.split(',').filter(|one| *one != "void");
        Some((name, [result].into_iter().chain(parameters.map(|one| translate(one).1)).collect()))
    };
    header.lines().filter_map(declare).collect()
}

#[test]
fn the_header_and_the_library_agree_on_every_signature() {
    assert_eq!(declared(), exported());
}

#[test]
fn the_header_has_all_of_multiverso_and_rabit() {
    let count = |prefix| declared().keys().filter(|name| name.starts_with(prefix)).count();
    assert_eq!([count("MV_"), count("Rabit"), count("trainyard_")], [17, 15, 1]);
}
