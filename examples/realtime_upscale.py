"""Draw a scene at half resolution, upscale it, and present it, in one command buffer a frame.

The left half of the view is bilinear, and the right half is the model's.
"""

import argparse
import collections
import time
from pathlib import Path

import numpy as np
import slangpy as spy
from PIL import Image

import anygpu
from anygpu import graphics

HERE = Path(__file__).parent
COLOUR, DEPTH, SAMPLES = spy.Format.rgba8_unorm, spy.Format.d32_float, 4
DRAWN = spy.TextureUsage.render_target | spy.TextureUsage.shader_resource
VERTICES = 6 + 7 * 36
IN_FLIGHT = 2


def draw(encoder, attachments, pipeline, vertices, **uniforms):
    target = attachments["color_attachments"][0]["view"].texture
    size = target.width, target.height
    with encoder.begin_render_pass(attachments) as render:
        cursor = spy.ShaderCursor(render.bind_pipeline(pipeline))
        for name, value in uniforms.items():
            cursor[name] = value
        viewport, scissor = spy.Viewport.from_size(*size), spy.ScissorRect.from_size(*size)
        render.set_render_state({"viewports": [viewport], "scissor_rects": [scissor]})
        render.draw({"vertex_count": vertices})


class Renderer:
    """Knows nothing of anygpu. It draws into `small`, and shows that beside `large`."""

    def __init__(self, device, width, height, shown_format):
        self.small, self.large = (
            device.create_texture(format=COLOUR, width=width * n, height=height * n, usage=DRAWN)
            for n in (1, 2)
        )
        many = {"type": spy.TextureType.texture_2d_ms, "sample_count": SAMPLES}
        many |= {"width": width, "height": height}
        resolved = spy.TextureUsage.render_target | spy.TextureUsage.resolve_source
        colour = device.create_texture(format=COLOUR, usage=resolved, **many).create_view({})
        depth = device.create_texture(format=DEPTH, usage=spy.TextureUsage.depth_stencil, **many)
        sky, small = spy.float4(0.1, 0.12, 0.17, 1), self.small.create_view({})
        self.attachments = {
            "color_attachments": [{"view": colour, "resolve_target": small, "clear_value": sky}],
            "depth_stencil_attachment": {"view": depth.create_view({})},
        }

        pixels = np.array(Image.open(HERE / "chelsea.png").convert("RGBA"))
        self.photo = device.create_texture(
            format=COLOUR, width=pixels.shape[1], height=pixels.shape[0], mip_count=5, usage=DRAWN
        )
        self.photo.copy_from_numpy(pixels)
        encoder = device.create_command_encoder()
        encoder.generate_mips(self.photo)
        device.submit_command_buffer(encoder.finish())
        edge = spy.TextureAddressingMode.clamp_to_edge
        self.smooth = device.create_sampler(address_u=edge, address_v=edge)

        shaders = str(HERE / "realtime_upscale.slang")
        self.scene = device.create_render_pipeline(
            device.load_program(shaders, ["place", "shade"]),
            None,
            targets=[{"format": COLOUR}],
            depth_stencil={"format": DEPTH, "depth_test_enable": True, "depth_write_enable": True},
            multisample={"sample_count": SAMPLES},
        )
        self.split = device.create_render_pipeline(
            device.load_program(shaders, ["cover", "split"]),
            None,
            targets=[{"format": shown_format}],
        )

    def draw_scene(self, encoder, seconds):
        aspect = self.small.width / self.small.height
        uniforms = {"time": seconds, "aspect": aspect, "photo": self.photo, "smooth": self.smooth}
        draw(encoder, self.attachments, self.scene, VERTICES, **uniforms)

    def draw_split(self, encoder, target):
        attachments = {"color_attachments": [{"view": target.create_view({})}]}
        uniforms = {"small": self.small, "large": self.large, "smooth": self.smooth}
        window = spy.float2(target.width, target.height)
        draw(encoder, attachments, self.split, 3, window=window, **uniforms)


class Screen:
    """A window's images or, with no window, one texture."""

    def __init__(self, device, width, height, headless):
        self.window, self.format = None, COLOUR
        if headless:
            self.image = device.create_texture(
                format=COLOUR, width=width, height=height, usage=DRAWN
            )
            return
        self.window = spy.Window(width, height, "anygpu", resizable=False)
        self.surface = device.create_surface(self.window)
        # The scene's colours are already encoded, so an sRGB surface would do that twice.
        plain = (spy.Format.bgra8_unorm, COLOUR)
        self.format = next(x for x in plain if x in self.surface.info.formats)
        self.surface.configure(width, height, self.format)

    def images(self):
        while self.window is None:
            yield self.image
        while not self.window.should_close():
            self.window.process_events()
            if image := self.surface.acquire_next_image():
                yield image
                self.surface.present()


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs=2, default=(1280, 720), metavar=("W", "H"))
    parser.add_argument("--api", default="automatic", choices=["vulkan", "d3d12", "metal"])
    parser.add_argument("--headless", action="store_true", help="open no window")
    parser.add_argument("--frames", type=int, metavar="N", help="stop after this many")
    parser.add_argument("-o", "--output", metavar="FILE", help="write the last frame there")
    options = parser.parse_args(arguments)
    if min(options.size) < 2 or any(side % 2 for side in options.size):
        parser.error("--size needs two even numbers")
    if options.frames is not None and options.frames < 1:
        parser.error("--frames must be at least 1")
    if options.headless and not options.frames:
        parser.error("--headless needs --frames")
    if options.output and not options.headless:
        parser.error("-o needs --headless")
    return options


def main(arguments=None):
    options = parse(arguments)
    width, height = options.size
    try:
        device = spy.Device(spy.DeviceType[options.api], enable_hot_reload=False)
    except RuntimeError:
        raise SystemExit(
            "SlangPy cannot open a GPU. `anygpu devices` says what is there."
        ) from None
    screen = Screen(device, width, height, options.headless)
    renderer = Renderer(device, width // 2, height // 2, screen.format)

    gpu = graphics.SlangPyDevice(device)
    upscale = gpu.prepare(
        anygpu.Session(HERE / "upscaler.onnx", gpu, precision="fp16"),
        inputs={"image": gpu.wrap_texture(renderer.small)},
        outputs={"upscaled": gpu.wrap_texture(renderer.large)},
    )

    ui = spy.ui.Context(device)
    panel = spy.ui.Window(ui.screen, "Bilinear | anygpu", size=spy.float2(330, 76))
    label = spy.ui.Text(panel, "")
    starts, submitted = collections.deque(maxlen=60), collections.deque()
    for frame, image in enumerate(screen.images()):
        starts.append(time.perf_counter())
        milliseconds = 1e3 * (starts[-1] - starts[0]) / max(len(starts) - 1, 1)
        label.text = f"{milliseconds:.2f} ms a frame\n{gpu.info.name}"

        encoder = device.create_command_encoder()
        renderer.draw_scene(encoder, frame / 60)
        upscale.record(encoder)
        renderer.draw_split(encoder, image)
        ui.begin_frame(image.width, image.height)
        ui.end_frame(image, encoder)
        submitted.append(device.submit_command_buffer(encoder.finish()))

        if len(submitted) > IN_FLIGHT:
            device.wait_for_submit(submitted.popleft())
        if frame + 1 == options.frames:
            break

    device.wait()
    upscale.check()
    if options.output:
        Image.fromarray(screen.image.to_numpy()).convert("RGB").save(options.output)
    print(label.text.replace("\n", ", on "))
    gpu.close()


if __name__ == "__main__":
    main()
