"""`modelzoo preprocess images`: masks however they were saved, deep pixels, pairing, and files of records."""

import base64
import io
import json
import shutil
import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
from helpers import tiny, train
from PIL import Image, ImageOps

from modelzoo.common.data.classes import Classes
from modelzoo.common.data.shards import Shards
from modelzoo.data_preprocessing import preprocess
from modelzoo.errors import InputError

Y, X = np.mgrid[:48, :64]
DISC = ((X - 21) ** 2 + (Y - 23) ** 2 < 200).astype(np.uint8)
THREE = DISC + 2 * ((X > 42) & (X < 60) & (Y > 10) & (Y < 37)).astype(np.uint8)
BLACK, BLUE, RED, WHITE = (0, 0, 0), (0, 0, 255), (255, 0, 0), (255, 255, 255)
VOC = [BLACK, (128, 0, 0), (0, 128, 0), (128, 128, 0), *[(9, 9, n) for n in range(251)], (224, 224, 192)]


def saved(picture, kind="png", **options):
    """The ending and the bytes of a file."""
    buffer = io.BytesIO()
    if kind == "npy":
        np.save(buffer, picture)
    else:
        picture = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
        picture.save(buffer, Image.registered_extensions()[f".{kind}"], **options)
    return kind, buffer.getvalue()


def tiff(array, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, array, **options)
    return "tif", buffer.getvalue()


def grey_png(levels, bits):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = np.packbits(np.unpackbits(levels[..., None], -1)[..., -bits:].reshape(len(levels), -1), -1)
    header = struct.pack(">IIBBBBB", *levels.shape[::-1], bits, 0, 0, 0, 0)
    data = zlib.compress(np.pad(rows, ((0, 0), (1, 0))).tobytes())
    return "png", b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")


def painted(ids, *colours):
    return np.array(colours, np.uint8)[ids]


def indexed(ids, *colours):
    picture = Image.fromarray(ids)
    picture.putpalette(np.array(colours, np.uint8).tobytes())
    return picture


def through_jpeg(array, quality=75):
    return np.array(Image.open(io.BytesIO(saved(array, "jpg", quality=quality)[1])))


def put(stem, file):
    path = Path(f"{stem}.{file[0]}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(file[1])


def write(*masks, images=(), root="in"):
    for number, mask in enumerate(masks):
        put(f"{root}/images/{number}", images[number] if images else saved(THREE * 50))
        put(f"{root}/labels/{number}", mask)


def read(root="in", item="label", **flags):
    """The names of the classes, and each example's mask or image."""
    shutil.rmtree("out", ignore_errors=True)
    manifest = preprocess("images", root, "out", **{"processes": 1} | flags)
    shards = Shards("out")
    arrays = [shards.example(row)[item] for row in range(len(shards))]
    return manifest.get("mask_values"), np.stack(arrays)[:, 0] if item == "label" else np.stack(arrays)


def refusal(pattern, root="in", **flags):
    with pytest.raises(InputError, match=pattern):
        read(root, **flags)


def warnings(capsys):
    return " ".join(line for line in "".join(capsys.readouterr()).splitlines() if "Warning" in line)


WHITE_DISCS = {
    "1-bit": saved(DISC > 0),
    "1-bit TIFF": saved(DISC > 0, "tif", compression="group4"),
    "1-bit BMP": saved(DISC > 0, "bmp"),
    "2-bit": grey_png(DISC * 3, 2),
    "4-bit": grey_png(DISC * 15, 4),
    "16-bit": saved(DISC * np.uint16(65535)),
    "16-bit big-endian": tiff(DISC * np.uint16(65535), byteorder=">"),
    "16-bit RGB": ("png", imagecodecs.png_encode(painted(DISC, BLACK, WHITE) * np.uint16(257))),
    "RGB": saved(painted(DISC, BLACK, WHITE)),
    "RGBA": saved(painted(DISC, (*BLACK, 255), (*WHITE, 255))),
    "RGBA with no alpha at all": saved(painted(DISC, (*BLACK, 0), (*WHITE, 0))),
    "palette": saved(indexed(DISC, BLACK, WHITE)),
    "GIF": saved(DISC * 255, "gif"),
    "lossless WebP": saved(DISC * 255, "webp", lossless=True),
    "black paint": saved(painted(DISC, (*BLACK, 0), (*BLACK, 255))),
    "black paint on clear white": saved(painted(DISC, (*WHITE, 0), (*BLACK, 255))),
    "faint white paint": saved(painted(DISC, (255, 0), (255, 90))),
    "black paint in a palette": saved(indexed(DISC, BLACK, BLACK), transparency=0),
    "JPEG": saved(DISC * 255, "jpg"),
    "poor JPEG": saved(painted(DISC, BLACK, WHITE), "jpg", quality=40),
    "JPEG, then PNG": saved(through_jpeg(DISC * 255)),
    "fine JPEG, then PNG": saved(through_jpeg(DISC * 255, 100)),
    "lossy WebP": saved(DISC * 255, "webp"),
}


@pytest.mark.parametrize("among_others", [False, True])
@pytest.mark.parametrize("form", WHITE_DISCS)
def test_a_disc_is_the_same_class_however_it_was_saved(form, among_others):
    write(WHITE_DISCS[form], *[saved(DISC * 255)] * among_others)
    names, labels = read()
    assert names == [0, 255] and (labels == DISC).all()


def test_palettes_that_differ_are_read_by_colour(capsys):
    write(
        saved(indexed(THREE, BLACK, BLUE, RED)),
        saved(indexed(2 - THREE, RED, BLUE, BLACK), "gif"),
        saved(painted(THREE, BLACK, BLUE, RED)),
        saved(painted(THREE, (*WHITE, 0), (*BLUE, 255), (*RED, 128))),
    )
    names, labels = read()
    assert names == [0, "#0000ff", "#ff0000"] and (labels == THREE).all()
    assert "--masks_hold ids" in warnings(capsys)


def test_palettes_that_agree_keep_their_ids_and_are_named_by_colour():
    bordered = np.where(Y == 0, 255, painted(THREE, 0, 1, 3)).astype(np.uint8)
    write(saved(indexed(bordered, *VOC)), saved(indexed(bordered, *VOC)))
    names, labels = read()
    assert names == [0, "#800000", "#008000", "#808000"] and (labels == bordered).all()
    put("in/labels/1", saved(painted(bordered, *VOC)))
    assert read()[0] == names and (read()[1] == bordered).all()


@pytest.mark.parametrize(
    "mask, ids",
    [
        (saved(THREE > 0), THREE > 0),
        (saved(THREE > 0, "npy"), THREE > 0),
        (grey_png(THREE, 4), THREE),
        (saved(THREE.astype(np.uint16)), THREE),
        (saved(THREE.astype(">f4"), "npy"), THREE),
        (saved(indexed(THREE, *VOC)), THREE),
        (saved(THREE // 2 * 2, "gif"), THREE // 2 * 2),
    ],
    ids=["1-bit", "boolean", "4-bit", "16-bit", "floats", "palette", "GIF"],
)
def test_other_forms_among_class_ids_hold_ids(mask, ids):
    write(saved(THREE), mask)
    names, labels = read()
    assert names == [0, 1, 2] and (labels[0] == THREE).all() and (labels[1] == ids).all()


@pytest.mark.parametrize(
    "part, expected",
    [
        (saved(DISC > 9), [0]),
        (saved(np.zeros((48, 64, 4), np.uint8)), [0]),
        (saved(DISC * 0, "jpg"), [0]),
        (saved(indexed(DISC * 0, RED)), [2]),
        (saved(indexed(DISC, RED, BLACK), "gif"), [2, 0]),
        (saved(painted(DISC, (*RED, 0), (*RED, 255))), [0, 2]),
    ],
    ids=["1-bit", "clear", "JPEG", "all red", "GIF", "layer"],
)
def test_a_folder_with_fewer_classes_matches_by_name(part, expected, capsys):
    write(saved(painted(THREE, BLACK, BLUE, RED)), root="whole")
    write(part)
    assert Classes(tuple(read()[0])).ids_in(Classes(tuple(read("whole")[0]))) == expected
    assert ("mark nothing" in warnings(capsys)) == (len(expected) == 1)


def test_black_paint_is_a_class_beside_other_paint():
    write(saved(painted(THREE, (*BLACK, 0), (*BLACK, 255), (*WHITE, 255))))
    names, labels = read()
    assert names == [0, 255, "#000000"] and (labels == painted(THREE, 0, 2, 1)).all()


def test_a_black_background_stays_one_beside_a_transparent_corner(capsys):
    write(saved(painted(THREE, (*BLACK, 255), (*RED, 255), (*BLACK, 0))))
    assert (read()[1] == DISC).all() and "taken for the background" in warnings(capsys)


def test_a_background_that_is_transparent_in_only_some_palettes_is_one_class():
    picture = indexed(DISC, BLACK, RED)
    write(saved(picture), saved(picture, transparency=0), saved(picture, "gif", transparency=0))
    names, labels = read()
    assert names == [0, "#ff0000"] and (labels == DISC).all()


def test_predicted_masks_have_the_colours_of_the_true_ones():
    write(*[saved(painted(THREE, (9, 9, 9), BLUE, RED))] * 2)
    read()
    params = tiny("unet", "train_input.data_dir=out", "eval_input.data_dir=out", "train_input.batch_size=2")
    folder = train("unet", params, 1).model_dir
    train("unet", params, mode="predict", model_dir=folder)
    assert Image.open(folder / "masks/00000_0.png").getpalette()[:9] == [9, 9, 9, *BLUE, *RED]


def test_classes_in_alpha_are_refused_until_saved_as_grey():
    layer = painted(THREE, (*BLACK, 0), (*BLACK, 128), (*BLACK, 255))
    write(saved(layer))
    refusal(r"0\.png has areas .* save that channel")
    write(saved(layer[..., 3]))
    assert (read()[1] == THREE).all()


def test_masks_hold_settles_what_a_palette_means(capsys):
    write(saved(indexed(THREE, BLACK, RED, RED)))
    assert (read()[1] == THREE).all() and "--masks_hold colours" in warnings(capsys)
    assert (read(masks_hold="colours")[1] == (THREE > 0)).all()
    write(saved(THREE), saved(indexed(THREE, BLACK, RED, BLUE)), saved(indexed(THREE, BLACK, BLUE, RED)))
    refusal("--masks_hold ids")
    assert (read(masks_hold="ids")[1] == THREE).all()


def test_masks_of_ids_among_masks_of_255_are_pointed_out(capsys):
    write(saved(DISC), saved(DISC * 255))
    assert read()[0] == [0, 1] and "others only 0 and 255" in warnings(capsys)
    assert read(masks_hold="colours")[0] == [0, 1, 255]


def test_a_few_high_ids_are_kept_on_request():
    write(saved(painted(THREE, 0, 15, 255)))
    names, labels = read(masks_hold="ids")
    assert names == list(range(16)) and (labels == painted(THREE, 0, 15, 255)).all()
    write(saved(painted(DISC, BLACK, RED)))
    refusal("#ff0000, which is no class id", masks_hold="ids")


def test_a_jpeg_mask_in_colour_is_thresholded_with_a_notice(capsys):
    write(saved(painted(DISC, BLACK, RED), "jpg", quality=90))
    names, labels = read()
    assert names == [0, "#ff0000"] and (labels == DISC).mean() > 0.99 and "Thresholded 1 JPEG" in warnings(capsys)


@pytest.mark.parametrize(
    "mask, colours",
    [
        (saved(painted(THREE, 0, 128, 255), "jpg", quality=90), "0,128,255"),
        (saved(painted(THREE, 0, 40, 255), "jpg", quality=98), "0,40,255"),
        (saved(painted(THREE, BLACK, RED, BLUE), "jpg", quality=90), "0,ff0000,#0000ff"),
        (saved(THREE, "jpg", quality=100), "0,1,2"),
        (saved(through_jpeg(painted(THREE, 0, 128, 255), 90)), "0,128,255"),
    ],
    ids=["grey", "dark grey", "colours", "ids", "then PNG"],
)
def test_more_classes_in_jpeg_are_refused_until_listed(mask, colours):
    write(mask)
    refusal("--mask_colours")
    assert (read(mask_colours=colours)[1] == THREE).mean() > 0.97


def test_jpeg_masks_of_different_colours_are_refused():
    write(saved(DISC * 255, "jpg"), saved(DISC * 128, "jpg"))
    refusal("0, 128, 255.*--mask_colours")
    refusal("'red' is no colour", mask_colours="0,red")


def test_ripples_that_pass_for_class_ids_are_pointed_out(capsys):
    write(saved(through_jpeg(DISC * 64)))
    read()
    assert "0.png, so the masks may be smoothed" in warnings(capsys)
    assert (read(mask_colours="0,64")[1] == DISC).all() and not warnings(capsys)
    write(saved((X // 5).astype(np.uint8)))
    assert len(read()[0]) == 13 and not warnings(capsys)


def test_real_classes_near_black_and_white_are_not_taken_for_ripples():
    write(saved(painted(X // 16, 0, 1, 254, 255)))
    assert read()[0] == [0, 1, 254, 255]


DEEP = np.random.default_rng(0).integers(4096, size=(48, 64, 4), dtype=np.uint16)
RGB, GREY = DEEP[..., :3].copy(), DEEP[..., 0].copy()
DEEP_FILES = {
    "RGB PNG": (("png", imagecodecs.png_encode(RGB)), RGB),
    "RGBA PNG": (("png", imagecodecs.png_encode(DEEP)), RGB),
    "grey and alpha PNG": (("png", imagecodecs.png_encode(DEEP[..., :2].copy())), GREY),
    "big-endian TIFF": (tiff(GREY, byteorder=">"), GREY),
    "RGB TIFF": (tiff(RGB, byteorder=">", compression="lzw"), RGB),
    "planar TIFF": (tiff(RGB.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"), RGB),
    "32-bit TIFF": (saved(GREY.astype(np.int32), "tif"), GREY),
    "float TIFF": (tiff(GREY.astype(">f8"), compression="zlib"), GREY.astype(np.float32)),
    "signed TIFF": (tiff(GREY.astype(np.int16) - 1024), GREY.astype(np.float32) - 1024),
    "big-endian array": (saved(GREY.astype(">u2"), "npy"), GREY),
}


@pytest.mark.parametrize("form", DEEP_FILES)
def test_pixels_keep_their_depth(form):
    file, expected = DEEP_FILES[form]
    write(saved(DISC), images=[file])
    (image,) = read(item="image")[1]
    assert image.dtype == expected.dtype and np.array_equal(image, np.atleast_3d(expected).transpose(2, 0, 1))


def test_the_pages_of_a_deep_tiff_are_a_volume():
    volume = np.stack([GREY, GREY + 1])
    write(tiff(np.stack([DISC, THREE]), photometric="minisblack"), images=[tiff(volume, photometric="minisblack")])
    assert np.array_equal(read(item="image")[1][0, 0], volume) and np.array_equal(read()[1][0], [DISC, THREE])


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_rotation_of_only_one_of_a_pair_is_applied_and_pointed_out(orientation, capsys):
    square, exif = GREY[:, :48].copy(), Image.Exif()
    exif[0x0112] = orientation
    png = saved(square, exif=exif)
    expected = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(png[1]))))
    write(*[saved(DISC[:, :48])] * 2, images=[png, tiff(square, extratags=[(0x0112, "H", 1, orientation)])])
    assert (read(item="image")[1] == expected).all() and "In 2 pairs" in warnings(capsys)
    write(saved(DISC[:, :48], exif=exif), images=[png], root="both")
    read("both")
    assert not warnings(capsys)


def test_images_of_two_kinds_and_broken_files_are_named():
    write(saved(DISC), saved(DISC), images=[saved(DISC), saved(GREY)])
    refusal(r"0\.png has 1 channel of 2-D uint8; .*1\.png has 1 channel of 2-D uint16")
    for form in ("RGB PNG", "RGB TIFF"):
        put("in/images/1", ("png", DEEP_FILES[form][0][1][:2000]))
        refusal(r"1\.png cannot be read.*--skip_bad_records")
        assert len(read(skip_bad_records=True)[1]) == 1


@pytest.mark.parametrize(
    "extra, message",
    [("labels/0_seg.png", "several masks"), ("images/0.bmp", "both match"), ("GT/0.png", "Several folders")],
)
def test_an_ambiguous_pair_is_refused_until_one_is_removed(extra, message):
    write(saved(DISC))
    put(f"in/{extra[:-4]}", saved(THREE, extra[-3:]))
    refusal(message)
    if message == "Several folders":
        assert (read(mask_dir="in/GT")[1] == THREE).all()
    Path("in", extra).unlink()
    assert (read()[1] == DISC).all()


def test_one_mask_does_not_serve_two_splits():
    for stem in ("in/train/a", "in/val/a", "truth/a"):
        put(stem, saved(DISC))
    refusal("both match", mask_dir="truth")


def test_names_match_in_any_case_and_normal_form_and_the_reading_is_recorded(capsys):
    put("in/images/e\u0301", saved(THREE))
    put("in/Masks/\u00c9_mask", saved(DISC * 255))
    put("in/Masks/spare", saved(DISC))
    put("in/annotations/e\u0301", ("xml", b"<boxes/>"))
    read_as = preprocess("images", "in", "out")["read_as"]
    assert (read_as["mask_folders"], read_as["masks_without_an_image"]) == ("Masks", "spare.png")
    assert read_as["pixels"] == "1 channel of uint8, 2-D" and "1 mask without an image" in warnings(capsys)
    assert read_as["classes"][1] == f"255 is class 1: {DISC.sum()} pixels"


def cell(array):
    return {"bytes": saved(array)[1], "path": None}


def test_parquet_is_read_with_its_splits():
    Path("in").mkdir()
    for split in ("train", "validation"):
        table = pa.Table.from_pylist([{"annotation": cell(THREE), "pixel_values": cell(GREY), "scene": 3}])
        pq.write_table(table, f"in/{split}-00000-of-00001.parquet")
    put("in/preview", saved(DISC))
    assert (read()[1] == THREE).all() and (read(item="image")[1] == GREY).all() and len(Shards("out/val")) == 1


def test_columns_of_pictures_are_named_when_unclear():
    pq.write_table(pa.Table.from_pylist([{"a": cell(GREY), "b": cell(DISC), "c": cell(THREE)}]), "in.parquet")
    refusal("--image_column", "in.parquet")
    refusal("--mask_column", "in.parquet", image_column="a")
    assert (read("in.parquet", image_column="a", mask_column="c")[1] == THREE).all()
    pq.write_table(pa.Table.from_pylist([{"image": cell(GREY), "label": 3}]), "in.parquet")
    refusal("--no_labels", "in.parquet")
    assert (read("in.parquet", "image", no_labels=True)[1] == GREY).all()


def test_jsonl_holds_paths_or_base64_and_the_linked_files_are_input():
    mask = {"bytes": base64.b64encode(saved(THREE)[1]).decode(), "path": None}
    put("in/train", ("jsonl", json.dumps({"image": {"bytes": None, "path": "files/a.png"}, "mask": mask}).encode()))
    refusal(r"train\.jsonl:1: 'image' names 'files/a\.png'")
    put("in/files/a", saved(GREY))
    assert (read()[1] == THREE).all() and Shards("out").example(0)["name"] == "a"
    put("in/files/a", saved(GREY + 1))
    with pytest.raises(InputError, match="other input"):
        preprocess("images", "in", "out")


def test_the_output_does_not_depend_on_the_processes(monkeypatch):
    monkeypatch.setattr("modelzoo.data_preprocessing.pipeline.CHUNK_RECORDS", 2)
    write(*(file for form, file in WHITE_DISCS.items() if "black paint" not in form))
    outputs = []
    for processes in (1, 2):
        read(processes=processes, resize="24x32")
        outputs.append({path.name: path.read_bytes() for path in Path("out").glob("[!.]*")})
    assert outputs[0] == outputs[1] and Shards("out").manifest["mask_values"] == [0, 255]


@pytest.mark.parametrize(
    "mask, colours, ids",
    [
        (saved(np.array([0, 128 * 257, 65535], np.uint16)[THREE]), "0,128,255", THREE),
        (saved(DISC > 0, "npy"), "0,255", DISC),
        (saved(DISC > 0, "npy"), "0,1", DISC),
    ],
    ids=["16 bits", "boolean as white", "boolean as 1"],
)
def test_listed_colours_fit_masks_of_any_depth(mask, colours, ids):
    write(mask)
    assert (read(mask_colours=colours)[1][0] == ids).all()


def test_ids_that_no_pixel_has_are_listed_as_gaps():
    write(saved(DISC * 3))
    read()
    assert Shards("out").manifest["class_gaps"] == [1, 2]
