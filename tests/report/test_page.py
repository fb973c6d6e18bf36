"""report.html, as a browser draws it."""

import contextlib
import re
import shutil
from pathlib import Path

import pytest

from qplan.data.saved import parse_summary
from qplan.data.text import visible
from qplan.report import as_page
from qplan.report.reading import read_summary

from .summaries import HOSTILE, SHAPES, saved, summary

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
FAULTS = Path(__file__).with_name("faults.js").read_text()
STYLE = "(element, names) => names.map(name => getComputedStyle(element)[name])"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@pytest.fixture
def opened(browser, tmp_path):
    @contextlib.contextmanager
    def open_page(html, **options):
        """Fails if the page asks for anything but itself, or complains."""
        (file := tmp_path / "report.html").write_text(html, encoding="utf-8")
        events = []
        with browser.new_page(offline=True, **options) as page:
            page.on("request", lambda request: events.append(request.url))
            for kind in ("console", "pageerror", "dialog"):
                page.on(kind, lambda event: events.append(event))
            page.goto(file.as_uri())
            yield page
        assert events == [file.as_uri()]

    return open_page


def faults(page, widths=(320, 600, 760, 1280)):
    found = []
    for width in widths:
        page.set_viewport_size({"width": width, "height": 800})
        found += [f"{width} px: {fault}" for fault in page.evaluate(FAULTS)]
    return found


def luminance(colour):
    levels = [int(level) / 255 for level in re.findall(r"\d+", colour)[:3]]
    linear = [x / 12.92 if x <= 0.04045 else ((x + 0.055) / 1.055) ** 2.4 for x in levels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def contrast(*colours):
    """As WCAG 2 defines it."""
    dark, light = sorted(map(luminance, colours))
    return (light + 0.05) / (dark + 0.05)


@pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH")
class TestInChromium:
    @pytest.mark.parametrize("shape", SHAPES)
    def test_nothing_overlaps_or_overflows_on_a_phone_a_desktop_or_paper(self, opened, shape):
        record = saved(**SHAPES[shape])
        with opened(as_page(parse_summary(record))) as page:
            assert page.locator(".chart").count() == 1 + len(record["devices"])
            assert page.locator(".chart .name", has_text="chosen").count() == 1
            assert faults(page) == []
            page.emulate_media(media="print")
            assert faults(page, [700]) == []

    @pytest.mark.parametrize(
        ("style", "fault"),
        [
            ("h1 { min-width: 400px }", "scrolls sideways"),
            (".mark path { translate: 0 -300px }", "leaves its chart"),
            (".chart text { font-size: 40px }", "overlaps"),
        ],
    )
    def test_a_broken_layout_is_noticed(self, opened, style, fault):
        with opened(as_page(summary(**SHAPES["smallest"]))) as page:
            page.add_style_tag(content=style)
            assert any(fault in each for each in faults(page, [320]))

    def test_a_bundles_own_report(self, opened, decoder_bundle):
        with opened(as_page(read_summary(decoder_bundle("llama", "ort,ov,tvm")))) as page:
            assert faults(page) == []
            assert page.get_by_role("region", name="Verification").locator("tbody tr").count() == 3
            assert page.get_by_role("region", name="Rooflines").locator(".mark").count() >= 12

    def test_each_stage_is_drawn_over_its_layers(self, opened):
        record = saved()
        stages = [stage for each in record["plan"].values() for stage in each]
        with opened(as_page(parse_summary(record))) as page:
            lanes = page.get_by_role("region", name="Where the layers run").locator(".lane").all()
            for lane, stage in zip(lanes, stages, strict=True):
                track, bar = (lane.locator(part).bounding_box() for part in (".track", ".track span"))
                edges = [(bar["x"] + end - track["x"]) / track["width"] * 26 for end in (0, bar["width"])]
                assert edges == pytest.approx(stage["layers"], abs=0.05)
                assert lane.locator(".label").inner_text() == stage["device"]

    def test_predicted_and_measured_differ_in_more_than_colour(self, opened):
        with opened(as_page(summary())) as page:
            predicted, measured = (page.locator(f"td .figure.{basis}") for basis in ("predicted", "measured"))
            names = ["fontStyle", "fontWeight", "borderTopStyle"]
            assert predicted.first.evaluate(STYLE, names) == ["italic", "400", "none"]
            assert measured.first.evaluate(STYLE, names) == ["normal", "700", "solid"]
            assert all(text.startswith("~") for text in predicted.all_text_contents())
            assert not any("~" in text for text in measured.all_text_contents())

    @pytest.mark.parametrize("scheme", ["light", "dark"])
    def test_text_and_marks_stand_out(self, opened, scheme):
        with opened(as_page(summary(devices=9)), color_scheme=scheme) as page:

            def colours(selector, name):
                every = "(all, name) => all.map(each => getComputedStyle(each)[name])"
                return set(page.locator(selector).evaluate_all(every, name))

            for ground in colours("body, section", "backgroundColor"):
                assert (luminance(ground) < 0.5) == (scheme == "dark")
                for ink in colours("body *:not(svg *)", "color") | colours("text", "fill"):
                    assert contrast(ink, ground) >= 4.5
                for paint in colours(".mark path", "stroke"):
                    assert contrast(paint, ground) >= 3

    def test_hostile_text_stays_text(self, opened):
        tags = (
            "() => [...document.querySelectorAll('*')].map(each => each.tagName + each.getAttributeNames())"
        )
        with opened(as_page(summary(layers=6, text="W" * 20))) as page:
            harmless = set(page.evaluate(tags))
        with opened(as_page(summary(**SHAPES["hostile"]))) as page:
            assert set(page.evaluate(tags)) == harmless
            assert page.locator("script, img").count() == 0
            assert page.locator("h1").inner_text() == f"made-up{visible(HOSTILE)}"
            for start in ("a note", "layers.0.mlp", "gpu", "it is slow"):
                assert start + visible(HOSTILE)[:60] in page.locator("main").inner_text()
            assert all(chart.get_attribute("aria-label") for chart in page.get_by_role("img").all())
