import csv
import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from command import TINY_GEMM, refusal, report, run

SECTIONS = (
    "scope hardware roofline instructions memory cases accuracy guidelines claims unknown method"
)
MARKS = {"measured here", "recorded", "published", "predicted"}
HOSTILE = "=<script>alert(1)</script>![x](y)"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def tables(*options):
    return {entry["table"]: entry["rows"] for entry in report("report", *options)["results"]}


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    place = tmp_path_factory.mktemp("report")
    done = run("report", cwd=place)
    assert (done.returncode, done.stderr) == (0, "")
    return place / "rafter-report"


@pytest.fixture
def b200_probes(tmp_path):
    """Figures that no GPU gave, unlike the published ones."""
    (tmp_path / "probes.json").write_text('{"format_version": 1, "gpu": "NVIDIA B200"}')
    (tmp_path / "tcgen05_latency.csv").write_text(
        "dtype,accumulator,sparsity,m,n,k,a_source,cta_group,mode,cycles\n"
        "fp16,fp32,dense,256,256,16,shared,2,pipelined,131.5\n"
        "fp16,fp32,dense,128,256,16,shared,1,issue,9.5\n"
    )
    (tmp_path / "tmem_bw.csv").write_text(
        "operation,beside,mode,cycles,tb_per_s_per_sm\n"
        "load,nothing,bandwidth,4,0.75\nstore,nothing,bandwidth,4,0.5\nload,nothing,latency,31,\n"
    )
    return tmp_path


def test_the_page_has_every_section_and_needs_nothing_else(folder):
    page = Page(folder / "report.html")
    assert [found["id"] for tag, found in page.elements if tag == "h2"] == SECTIONS.split()
    assert sum(tag == "svg" for tag, _ in page.elements) >= 20
    ids = [found["id"] for _, found in page.elements if "id" in found]
    assert len(ids) == len(set(ids))
    for tag, found in page.elements:
        assert tag not in ("script", "link", "img", "iframe")
        assert "href" not in found or found["href"].removeprefix("#") in ids
    assert not re.search(r"\b(nan|inf|null)\b", page.text)


def test_markdown_shows_plots_that_are_there_and_well_formed(folder):
    plots = re.findall(r"!\[Figure \d+\]\((.*)\)", (folder / "report.md").read_text())
    assert {folder / path for path in plots} == set(folder.glob("plots/*.svg"))
    for path in plots:
        drawn = ElementTree.parse(folder / path).getroot()
        assert not re.search(r"\b(nan|inf)\b", (folder / path).read_text())
        assert any(e.tag.endswith(("circle", "rect")) or e.get("fill") for e in drawn[1:])


def test_every_figure_has_a_mark_and_none_claims_to_be_measured_here(folder):
    for path in folder.glob("tables/*.csv"):
        if path.stem in ("terms", "unknowns"):
            continue
        for row in read_csv(path):
            assert set(row["origin"].split(", ")) <= MARKS - {"measured here"}, path


def test_figures_are_those_of_the_other_commands(folder):
    (row,) = (
        r
        for r in read_csv(folder / "tables/gemm-bf16.csv")
        if r["m"] == "16" and r["gpu"] == "b200"
    )
    (single,) = report("predict", "--gpu=b200", "--m=16", "--n=7168", "--k=8192")["results"]
    assert float(row["predicted_us"]) == single["predicted_us"]
    ridges = {
        (r["gpu"], r["dtype"]): r["ridge_memory"] for r in read_csv(folder / "tables/peaks.csv")
    }
    assert float(ridges["b200", "bf16"]) == pytest.approx(292.21, abs=0.01)


def test_claims_have_their_published_evidence():
    claims = tables()["claims"]
    assert len(claims) == 13
    assert (claims[0]["verdict"], claims[0]["origin"]) == ("Wrong", "published")
    assert "128.7 cycles" in claims[0]["evidence"]
    assert [row["verdict"] for row in claims if "16 TB/s" in row["claim"]] == ["Not measured"]


def test_probes_replace_published_figures(b200_probes):
    found = tables("--probes", b200_probes)
    eleven, tmem = (row for row in found["claims"] if re.search("11 cycles|16 TB/s", row["claim"]))
    assert eleven["origin"] == tmem["origin"] == "measured here"
    assert "131.5 cycles" in eleven["evidence"]
    assert "Issuing takes 9.5" in eleven["evidence"]
    assert (tmem["verdict"], "reads 0.75 TB/s" in tmem["evidence"]) == ("Wrong", True)
    assert all("published" not in row["origin"] for row in found["instruction-model"])
    assert [row["gpus"] for row in found["unknowns"] if "TMEM" in row["unknown"]] == ["b100"]


def test_benchmarks_count_only_from_a_gpu(tmp_path):
    path = tmp_path / "gemm.json"
    run(*TINY_GEMM, "--budget-ms", 0, "--json", path)
    assert "benchmarks" not in tables("--bench", path)
    document = json.loads(path.read_text())
    document["environment"]["gpu"] = "NVIDIA H100 80GB HBM3"
    document["results"][0] |= {"m": 1024, "n": 4096, "k": 4096, "time_us": 50.125}
    path.write_text(json.dumps(document))
    (row,) = tables("--bench", path)["benchmarks"]
    options = "--kernels rafter --gpu h100 --m 1024 --n 4096 --k 4096 --mode w4a16"
    assert row["predicted_us"] == report("predict", *options.split())["results"][0]["predicted_us"]
    assert (row["measured_us"], row["origin"]) == (50.125, "measured here, predicted")


def test_a_users_text_stays_text(tmp_path):
    facts = run("facts", "h100", "--format", "csv").stdout
    (tmp_path / "facts.csv").write_text(re.sub(r"(?m)^h100,", f"{HOSTILE},", facts))
    (tmp_path / "shapes.csv").write_text(f"name,m,n,k,time_us\n{HOSTILE},8,64,64,3\n")
    options = ("--facts", "facts.csv", "--shapes", "shapes.csv", "--gpu", HOSTILE)
    done = run("report", *options, "--title", HOSTILE, "--output", "page.html", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    page = Page(tmp_path / "page.html")
    assert HOSTILE in page.text
    assert all(tag != "script" for tag, _ in page.elements)
    files = tmp_path / "page-files"
    assert not re.search(r"(?<!\\)<script|!\[x\]", (files / "report.md").read_text())
    for path in files.glob("plots/*.svg"):
        assert not any(e.tag.endswith("script") for e in ElementTree.parse(path).iter())
    for path in files.glob("tables/*.csv"):
        with path.open(newline="") as file:
            assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row), path


@pytest.mark.parametrize("gpus", ["a100", "gb10", "rtx-5090,h20", "gb200-nvl72,b300,h200"])
@pytest.mark.parametrize("kernels", ["vendor", "rafter"])
def test_any_gpus_make_a_whole_report(gpus, kernels):
    done = run("report", gpus, "--kernels", kernels, "--format", "html")
    assert done.stdout.endswith("</html>\n"), done.stderr
    assert not re.search(r"\b(nan|inf|null)\b", done.stdout)


def test_one_format_goes_to_standard_output(tmp_path):
    assert run("report", "--format", "markdown", cwd=tmp_path).stdout.startswith("# Tensor cores")
    assert run("report", "--format", "csv").stdout.startswith("table,row,column,value,origin\n")
    assert not list(tmp_path.iterdir())


def test_bad_input_is_refused_before_anything_is_written(tmp_path, b200_probes):
    output = ("--output", tmp_path / "out")
    assert "no known GPU" in refusal("report", "h900", *output)
    assert "probes.json" in refusal("report", "--probes", tmp_path / "absent", *output)
    assert "not the JSON of" in refusal("report", "--bench", b200_probes / "probes.json", *output)
    (b200_probes / "mem_bw.csv").write_text("gb_per_s\n12abc\n")
    assert "mem_bw.csv, line 2" in refusal("report", "--probes", b200_probes, *output)
    assert not (tmp_path / "out").exists()


def test_an_input_is_not_overwritten(tmp_path):
    path = tmp_path / "tables/your-kernels.csv"
    path.parent.mkdir()
    path.write_text("m,n,k\n1,8,8\n")
    assert "is an input" in refusal("report", "--shapes", path, "--output", tmp_path)
    assert path.read_text() == "m,n,k\n1,8,8\n"
    assert not (tmp_path / "report.html").exists()
