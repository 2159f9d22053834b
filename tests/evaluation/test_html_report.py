import io
import os
import shutil

import pytest
from PIL import Image
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from derainmodels.evaluation.api import evaluate_model
from tests.evaluation.test_evaluation import Darken, write_flat_pairs

MARKUP_NAME = '"><img src=x onerror=document.title=1>{{7*7}}.png'


@pytest.fixture
def browser():
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    for flag in ("headless", "disable-gpu", "disable-background-networking", "disable-quic"):
        options.add_argument(f"--{flag}")
    options.add_argument("--disable-component-update")
    options.add_argument("--window-size=1200,1000")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def test_report_works_in_a_browser(browser, tmp_path):
    pairs = write_flat_pairs(tmp_path / "pairs", [30, 80, 50])
    for role in ("input", "target"):
        (pairs / role / "1.png").rename(pairs / role / MARKUP_NAME)
    evaluate_model(pairs, {"<i>a</i>": Darken(10), "b": Darken(20)}, report=tmp_path / "a.html")
    shutil.rmtree(pairs)
    browser.get((tmp_path / "a.html").as_uri())

    captions = [x.text for x in browser.find_elements(By.TAG_NAME, "figcaption")]
    assert captions == [f"input/{name}" for name in (MARKUP_NAME, "2.png", "0.png")]
    assert "<i>a</i>" in browser.find_element(By.ID, "summary").text
    assert browser.title == "Deraining comparison"
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []

    slider = browser.find_element(By.CLASS_NAME, "slider")

    def get_levels():
        """The displayed level at a tenth, four tenths and nine tenths of the width."""
        image = Image.open(io.BytesIO(slider.screenshot_as_png)).convert("L")
        return [image.getpixel((image.width * x // 10, 20)) for x in (1, 4, 9)]

    assert get_levels() == [180, 180, 160]
    offset = -slider.size["width"] // 4
    webdriver.ActionChains(browser).drag_and_drop_by_offset(slider, offset, 0).perform()
    assert get_levels() == [180, 160, 160]
    Select(browser.find_element(By.NAME, "left")).select_by_visible_text("Ground truth")
    Select(browser.find_element(By.NAME, "right")).select_by_index(1)
    assert get_levels() == [100, 170, 170]
