//! Tables as people save them.

use serde_json::json;

use crate::common::{Folder, assert_says, each_line, gzip, pets, sparse, table, weights};

#[test]
fn a_table_as_people_save_it_trains_the_same_weights_as_a_clean_one() {
    let clean = pets();
    let expected = weights(&clean, "");
    let numbered = |corner: &str| {
        each_line(
            &clean,
            |at, line| if at == 0 { format!("{corner}{line}") } else { format!("{at},{line}") },
        )
    };
    for (form, text) in [
        ("semicolons", clean.replace(',', ";").replace('.', ",")),
        ("tabs", clean.replace(',', "\t")),
        ("aligned", clean.replace(',', "   ")),
        ("Windows", format!("\u{feff}{}", clean.replace('\n', "\r\n"))),
        ("carriage returns", clean.replace('\n', "\r")),
        (
            "padded quotes",
            each_line(&clean, |_, line| format!("\"{}\"", line.replace(',', "\", \""))),
        ),
        ("commas in quotes", clean.replace("Oslo", " \"Oslo, Norway\"")),
        ("empty rows", clean.replace("dog\n", "dog\n\n,,,\n")),
        ("titles", format!("Pets, by size\nExported,2024,,\n\n{clean}")),
        ("no-break spaces", clean.replace("Oslo", "Oslo S").replacen(" S", "\u{a0}S", 1)),
        ("no header", clean.replace("size,age,town,kind\n", "")),
        ("trailing commas", clean.replace('\n', ",\n")),
        (
            "Markdown",
            each_line(&clean, |at, line| {
                let rule = if at == 0 { "\n|---:|---:|:---|:---|" } else { "" };
                format!("| {} |{rule}", line.replace(',', " | "))
            }),
        ),
        ("write.csv", numbered("\"\",")),
        ("write.table", numbered("")),
    ] {
        assert!(weights(text, "") == expected, "{form}");
    }
    assert!(weights(gzip(clean.as_bytes()), "--label KIND") == expected);
    let utf16: Vec<_> =
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(weights(utf16, "--label 4") == expected);
}

#[test]
fn a_number_that_stands_for_a_missing_one_counts_as_missing() {
    let marked = weights(pets().replace(",6,", ",-99,"), "--missing -99");
    assert!(marked == weights(pets().replace(",6,", ",,"), ""));
    let marked = weights(sparse(1).replace("3:0.5", "3:-99"), "--missing -99");
    assert!(marked == weights(sparse(1).replace("3:0.5", ""), ""));
}

#[test]
fn columns_can_be_listed_with_commas_unless_a_name_has_one() {
    let expected = weights(pets(), "--ignore age --ignore town");
    assert!(weights(pets(), "--ignore age,3") == expected);
    let folder = Folder::with(pets().replace("size", "\"age,town\""));
    assert_says(&folder.train("--ignore age,town"), &["--ignore: \"age,town\"\n"]);
}

#[test]
fn preprocessing_comes_from_the_training_rows_and_all_that_is_left_out_is_reported() {
    let folder =
        Folder::with("Title\nx,town,id,y\n1,a,1,p\n5,b,2,q\nNA,?,3,p\n,a,4,q\n99,c,5,p\n7,a,6,\n");
    assert_says(
        &folder.train("--ignore ID"),
        &[
            "4 to train on, 1 to test on",
            "lines above the table, left out: 1 (first on line 1: \"Title\")",
            "--ignore: \"id\"",
            "training mean: 2 (first on line 5",
            "training never saw, given no category: 1 (first on line 7: \"c\")",
            "rows without a label, left out: 1 (first on line 8)",
        ],
    );
    let saved = folder.preprocessing();
    let table = &saved["features"]["table"];
    assert_eq!(table["numeric"], json!([{"position": 0, "mean": 3.0, "deviation": 2.0}]));
    assert_eq!(table["text"], json!([{"position": 1, "categories": ["a", "b"]}]));
}

#[test]
fn an_ambiguous_file_is_refused_with_its_line_and_a_flag_that_settles_it() {
    let typo = pets().replace("\n4.5,", "\n\n4.S,").replace('\n', "\r\n");
    let grouped = pets().replace(',', ";").replace(".5", ",500").replace("\n0,", "\n1,");
    for (text, line, flag) in [
        (typo.clone(), "line 7: column \"size\"", "--text size"),
        (typo, "\"4.S\"", "--missing 4.S"),
        (grouped, "line 2: \"1,500\"", "--decimal comma"),
        (pets().replace("size,age,town", "2023,2024,2025"), "line 1:", "--header yes"),
        (pets().replacen("dog", "Dog", 1), "line 3:", "--spelling loose"),
        (pets().replacen("Rome", "\"Rome", 2), "line 4: a quote", "--quotes no"),
        (pets() + "1,2,Oslo,\"cat\n\n1,2,Oslo,cat\n", "line 32: a quote", "--quotes no"),
    ] {
        let folder = Folder::with(text);
        let name = flag.split(' ').next().unwrap();
        assert_says(&folder.refusal(""), &[line, name]);
        folder.train(flag);
    }
}

#[test]
fn a_broken_file_is_refused_with_its_cause() {
    let ids: String = (0..50).map(|i| format!("{},id{i}\n", i % 3)).collect();
    let packed = gzip(pets().as_bytes());
    for (bytes, cause) in [
        (Vec::new(), "no rows"),
        (pets().replace("4.5,4,", "4.5,").into(), "line 6: the table has 4 columns"),
        (pets().replace("dog", "cat").into(), "only one value"),
        (ids.into(), "50 different values in 50 rows"),
        ((sparse(1) + "1 1099511627776:1\n").into(), "line 31: the index"),
        ((sparse(1) + "1 2:1 1:1 2:3\n").into(), "line 31: the index 2 appears twice"),
        ((sparse(1) + "1 2:inf\n").into(), "line 31: \"2:inf\""),
        ([pets().as_bytes(), b"1,1,Malm\xf6,cat\n"].concat(), "line 32: this is not UTF-8"),
        (packed[..packed.len() - 20].to_vec(), "damaged or cut short"),
        ([&packed[..], &[0; 512]].concat(), "other bytes follow it"),
        (b"PK\x03\x04\x14\0".into(), "a workbook, an archive or another binary format"),
        ("{\"size\": 1, \"kind\": 0}\n{\"size\": 2, \"kind\": 1}\n".repeat(9).into(), "JSON"),
        // 10 GiB of one line.
        (gzip(&[b'7'; 1 << 20]).repeat(10 << 10), "longer than the limit"),
    ] {
        assert_says(&Folder::with(bytes).refusal(""), &[cause]);
    }
}

#[test]
fn a_file_in_another_encoding_is_read_once_that_is_named() {
    let text = pets().replace("Oslo", "Malmö €");
    let byte = |c| if c == '€' { 0x80 } else { c as u8 };
    let windows: Vec<u8> = text.chars().map(byte).collect();
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (bytes, flag) in [(windows, "--encoding windows-1252"), (utf16, "--encoding utf-16le")] {
        let folder = Folder::with(&bytes);
        assert_says(&folder.refusal(""), &[flag]);
        assert_says(&folder.refusal("--encoding utf-8"), &[flag]);
        // A byte-order mark outranks the flag.
        folder.write("test", format!("\u{feff}{text}"));
        assert!(!folder.train(&format!("{flag} --test test")).contains("never saw"));
        let towns = &folder.preprocessing()["features"]["table"]["text"][0]["categories"];
        assert_eq!(*towns, json!(["Lima", "Malmö €", "Rome"]));
        assert_eq!(folder.predict(bytes, flag), folder.predict(&text, ""));
    }
}

#[test]
fn runs_of_spaces_separate_columns_despite_a_tab_or_a_comma_among_them() {
    let rows = pets().replace("size,age,town,kind\n", "");
    let expected = weights(&rows, "");
    let aligned = |between: [&str; 3], town: &str| {
        each_line(&rows, |_, line| {
            let cells: Vec<_> = line.split(',').collect();
            let [a, b, c] = between;
            format!("{}{a}{}{b}\"{}{town}\"{c}{}", cells[0], cells[1], cells[2], cells[3])
        })
    };
    for text in [
        aligned(["   ", "\t", " "], " old town"),
        aligned(["   ", "  ", " \t"], ", old town"),
        aligned(["   ", "  ", "  "], "").replace('.', ","),
    ] {
        assert!(weights(&text, "") == expected, "{text}");
    }
    assert!(weights(aligned([" ", "\t", " "], ""), "--delimiter space") == expected);
    assert!(
        weights(aligned(["\t"; 3], "  old town").replace('"', ""), "--delimiter tab") == expected
    );
}

#[test]
fn quotes_and_spaces_inside_a_quoted_cell_are_text() {
    let folder = Folder::with(table("x,a,b,y", 20, |i| {
        format!(r#"0.36{i}," ""big","12""",{}"#, ["p", "q"][i % 2])
    }));
    folder.train("");
    let text = &folder.preprocessing()["features"]["table"]["text"];
    assert_eq!(
        [&text[0]["categories"], &text[1]["categories"]],
        [&json!(["\"big"]), &json!(["12\""])]
    );
}

#[test]
fn gzip_may_have_several_members_but_nothing_after_them() {
    let text = pets();
    let members = [&text[..100], &text[100..]].map(|part| gzip(part.as_bytes())).concat();
    assert!(weights(&members, "") == weights(&text, ""));
    for tail in [&[0; 512][..], b"1,2,Oslo,cat\n"] {
        assert_says(&Folder::with([&members, tail].concat()).refusal(""), &["damaged"]);
    }
}

#[test]
fn dates_and_codes_are_categories_and_amounts_with_a_unit_are_refused() {
    let with = |form: &str| {
        let cell = |i: usize| {
            form.replace('N', &(10 + i % 20).to_string()).replace('L', ["A", "B", "C"][i % 3])
        };
        Folder::with(table("x,y,when", 60, |i| format!("{},{},{}", i % 7, i % 2, cell(i))))
    };
    for form in
        ["N-Aug", "N August", "20N-Aug", "N. AUG.", "N/sept", "N.08.", "NL", "2024-08-N 12:30"]
    {
        assert_says(&with(form).train("--label y"), &["1 numeric and 1 text columns"]);
    }
    for form in ["N kg", "$N", "N%", "N m", "N.5 €"] {
        assert_says(&with(form).refusal("--label y"), &["seems to hold numbers", "--text"]);
    }
}

#[test]
fn arff_is_named_with_flags_that_read_its_rows() {
    let declarations = "% Pets, made up\n@RELATION pets\n@attribute size numeric\n@attribute age numeric\n\
        @attribute town {Lima,Oslo,Rome}\n@attribute kind {cat,dog}\n\n@DATA";
    let text = pets().replace("size,age,town,kind", declarations) + "%\n% The end\n";
    assert_says(&Folder::with(&text).refusal(""), &["ARFF", "--skip 8 --header no"]);
    assert!(weights(text, "--skip 8 --header no") == weights(pets(), ""));
}
