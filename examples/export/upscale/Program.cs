// Doubles a picture's size: Upscale WEIGHTS PICTURE.ppm OUTPUT.ppm

using System.Text;
using System.Text.RegularExpressions;
using AnyGpu;

if (args.Length != 3) return Fail("usage: Upscale WEIGHTS PICTURE.ppm OUTPUT.ppm");
try
{
    byte[] file = File.ReadAllBytes(args[1]);
    const string gap = @"(?:\s|#.*\n)+";
    string start = Encoding.Latin1.GetString(file, 0, Math.Min(file.Length, 4096));
    Match header = Regex.Match(start, $@"^P6{gap}(\d{{1,9}}){gap}(\d{{1,9}}){gap}255\s");
    if (!header.Success) return Fail($"{args[1]} is not a binary PPM of 8 bits");
    long width = long.Parse(header.Groups[1].Value), height = long.Parse(header.Groups[2].Value);

    using Session session = upscaler_model.Open(new Options { Weights = args[0] });
    Output large = session.Run<byte>(file.AsSpan(header.Length), height, width, 3)[0];

    using FileStream output = File.Create(args[2]);
    output.Write(Encoding.ASCII.GetBytes($"P6 {large.Shape[1]} {large.Shape[0]} 255\n"));
    output.Write(large.AsSpan<byte>());
    Console.WriteLine($"Upscaled on {session.DeviceName}");
    return 0;
}
catch (Exception error) when (error is AnyGpuException or IOException)
{
    return Fail(error.Message);
}

static int Fail(string message)
{
    Console.Error.WriteLine(message);
    return 1;
}
